// The server joins these files into one script. Text only ever enters the page as text nodes.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "width" && node instanceof HTMLElement) node.style.width = value;
    else if (value) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const NOTHING = "–";
const sum = (values) => values.reduce((total, value) => total + value, 0);
const count = (value) => Math.round(value).toLocaleString("en");
const rate = (value) => (value > 0 && value < 10 ? value.toFixed(1) : count(value));
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

// Rounded down, so that a figure just short of its target never seems to reach it.
function percent(share) {
  if (share === null) return NOTHING;
  const tenths = Math.floor(share * 1000 + 1e-6);
  return `${tenths < 100 ? tenths / 10 : Math.floor(tenths / 10)}%`;
}

function duration(seconds) {
  if (seconds === null || seconds === undefined) return NOTHING;
  if (seconds < 0.9995) return `${+(seconds * 1e3).toFixed(seconds < 0.01 ? 1 : 0)} ms`;
  return `${+seconds.toFixed(seconds < 100 ? 1 : 0)} s`;
}

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, bytes)) / 3));
  return `${rate(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// Where this page is served from, with or without a last slash: a proxy may add any prefix.
const ROOT = location.origin + location.pathname.replace(/\/?$/, "/");

const apiKey = {
  name: `splitserve key for ${ROOT}`,
  value: "",
  // A browser may forbid storage, and then the key lasts until a reload.
  load() {
    try { this.value = sessionStorage.getItem(this.name) ?? ""; } catch {}
  },
  save(value) {
    this.value = value;
    try { sessionStorage.setItem(this.name, value); } catch {}
  },
};

function call(path, options) {
  // A header holds bytes, and the server compares the key's UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey.value));
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(ROOT + path, { ...options, headers });
}

async function refusalOf(response) {
  const body = await response.json().catch(() => null);
  return body?.error?.message ?? `the server answered ${response.status}`;
}
