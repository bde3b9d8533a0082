// Calls `onPiece` with each piece of PCM, and returns the function that turns the microphone off.
export async function openMicrophone(onPiece, onLost) {
  if (!navigator.mediaDevices) {
    throw new Error("Browsers give the microphone only to pages on HTTPS or localhost. Try kubectl port-forward.");
  }
  const audio = { channelCount: 1, echoCancellation: true, noiseSuppression: true };
  const stream = await navigator.mediaDevices.getUserMedia({ audio }).catch((error) => {
    throw new Error(`The microphone is not available: ${error.message}`);
  });
  const context = new AudioContext();
  const close = () => {
    for (const track of stream.getTracks()) track.stop();
    context.close();
  };
  try {
    await context.audioWorklet.addModule(new URL("capture.js", import.meta.url));
  } catch (error) {
    close();
    throw error;
  }
  const capture = new AudioWorkletNode(context, "capture");
  capture.port.onmessage = ({ data }) => onPiece(data);
  context.createMediaStreamSource(stream).connect(capture).connect(context.destination);
  stream.getAudioTracks()[0].onended = onLost;
  return close;
}
