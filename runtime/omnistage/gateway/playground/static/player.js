// Plays an answer again. Chromium's own controls keep Escape from the page, and leave their seek bar no room.

import { element } from "./dom.js";

const clock = (seconds) => `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

export function playerOf(src) {
  const audio = element("audio", { src });
  const toggle = element("button", { type: "button" }, "Play");
  const seek = element("input", { type: "range", max: 0, step: "any", value: 0, ariaLabel: "Position" });
  const time = element("span", { className: "aside" });
  const save = element("a", { href: src, download: "answer.wav", className: "aside" }, "Save");
  // `play` is refused if a pause comes before it has begun.
  toggle.onclick = () => (audio.paused ? audio.play().catch(() => {}) : audio.pause());
  seek.oninput = () => (audio.currentTime = seek.valueAsNumber);
  audio.onplay = audio.onpause = () => (toggle.textContent = audio.paused ? "Play" : "Pause");
  audio.onloadedmetadata = audio.ontimeupdate = () => {
    seek.max = audio.duration;
    seek.value = audio.currentTime;
    time.textContent = seek.ariaValueText = clock(audio.paused && !audio.currentTime ? Math.ceil(audio.duration) : audio.currentTime);
  };
  return element("div", { className: "player", role: "group", ariaLabel: "The answer's speech" }, audio, toggle, seek, time, save);
}
