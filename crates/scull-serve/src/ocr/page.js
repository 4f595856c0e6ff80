"use strict";
// What the server sends is only ever set as text or as an attribute's value.

const byId = (id) => document.getElementById(id);
let chosen, request;

function say(text, hasFailed = false) {
  byId("status").textContent = text;
  byId("status").classList.toggle("failed", hasFailed);
}

function drawn(name, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => element.setAttribute(key, value));
  return element;
}

function section({ prunedResult: found, inputImage, docPreprocessingImage }, size) {
  const isSideways = (found.doc_preprocessor_res?.angle ?? 0) % 180 !== 0;
  const [width, height] = isSideways ? [size.height, size.width] : [size.width, size.height];
  const picture = drawn("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The page and its boxes" });
  picture.append(drawn("image", { width, height, href: `data:image/jpeg;base64,${docPreprocessingImage ?? inputImage}` }));
  const list = document.createElement("ol");
  found.rec_texts.forEach((text, index) => {
    const box = drawn("polygon", { points: found.rec_polys[index].join(" ") });
    const line = Object.assign(document.createElement("li"), { textContent: text, dir: "auto" });
    line.title = `score ${found.rec_scores[index].toFixed(2)}`;
    const mark = (isOn) => () => [box, line].forEach((own) => own.classList.toggle("marked", isOn));
    [box, line].forEach((own) => Object.assign(own, { onpointerenter: mark(true), onpointerleave: mark(false) }));
    picture.append(box);
    list.append(line);
  });
  const element = document.createElement("section");
  element.append(picture, list);
  return element;
}

const dataUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

async function read(file) {
  if (!file) return;
  request?.abort();
  [chosen, request] = [file, new AbortController()];
  const { signal } = request;
  byId("pages").replaceChildren();
  say(`Reading ${file.name}…`);
  try {
    const headers = { "Content-Type": "application/json" };
    if (byId("token").value) headers.Authorization = `Bearer ${byId("token").value.trim()}`;
    const body = JSON.stringify({ file: await dataUrl(file), visualize: true });
    const reply = await fetch("ocr", { method: "POST", headers, body, signal });
    byId("login").hidden = reply.status !== 401;
    const { errorCode, errorMsg, result } = await reply.json();
    if (errorCode) return say(`${file.name}: ${errorMsg}`, true);
    const sizes = result.dataInfo.pages ?? [result.dataInfo];
    byId("pages").replaceChildren(...result.ocrResults.map((page, index) => section(page, sizes[index])));
    const count = byId("pages").querySelectorAll("li").length;
    say(`${file.name}: ${count} ${count === 1 ? "line" : "lines"}`);
  } catch (error) {
    if (!signal.aborted) say(`${file.name}: ${error.message}`, true);
  }
}

const instead = (handle) => (event) => (event.preventDefault(), handle(event));
byId("file").onchange = (event) => read(event.target.files[0]);
byId("login").onsubmit = instead(() => read(chosen));
document.ondragover = instead(() => {});
document.ondrop = instead((event) => read(event.dataTransfer.files[0]));
document.onpaste = (event) => read(event.clipboardData.files[0]);
