// An audio worklet: the microphone, at whatever rate, as 40 ms pieces of 16-bit PCM at 24 kHz.

const RATE = 24000;

class Capture extends AudioWorkletProcessor {
  #piece = new Int16Array(RATE * 0.04);
  #filled = 0;
  #sum = 0;
  #weight = 0;

  process([[samples]]) {
    const step = sampleRate / RATE;
    for (const sample of samples ?? []) {
      // Each output sample is the mean of the stretch of input that it covers.
      let left = 1;
      while (this.#weight + left >= step) {
        const share = step - this.#weight;
        this.#put((this.#sum + share * sample) / step);
        left -= share;
        this.#sum = this.#weight = 0;
      }
      this.#sum += left * sample;
      this.#weight += left;
    }
    return true;
  }

  #put(sample) {
    this.#piece[this.#filled++] = Math.max(-1, Math.min(1, sample)) * 32767;
    if (this.#filled === this.#piece.length) {
      this.port.postMessage(this.#piece);
      this.#filled = 0;
    }
  }
}

registerProcessor("capture", Capture);
