"use strict";
// Names come from the model, so they are only ever set as text.
const data = JSON.parse(document.getElementById("data").textContent);
const WIDTH = 136, HEIGHT = 34, COLUMN = 148, ROW = 54, MARGIN = 44, MOST_LISTED = 12;
const COLORS = [[255, 250, 235], [253, 205, 120], [238, 110, 50], [150, 20, 30]];
const byId = id => document.getElementById(id);
const slowest = data.steps.reduce((most, step) => Math.max(most, step.seconds), 0);

function add(parent, tag, attributes = {}, text = "") {
  const isDrawn = tag === "svg" || parent instanceof SVGElement;
  const element = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

const duration = s => s >= 1 ? `${s.toFixed(2)} s` : s >= 1e-3 ? `${(s * 1e3).toFixed(2)} ms` : `${(s * 1e6).toFixed(1)} µs`;
const share = s => `${(100 * s / (data.seconds || 1)).toFixed(1)}%`;
const isMeasured = "seconds" in data;
const heat = seconds => Math.min(Math.sqrt(seconds / (slowest || 1)), 1);
const stepName = step => `${step.number}  ${step.kernel} ${step.shape.join("×")}`;
const amount = new Intl.NumberFormat("en", {notation: "compact", maximumSignificantDigits: 3}).format;

const ruler = document.createElement("canvas").getContext("2d"), family = getComputedStyle(document.body).fontFamily;

// As much of the text as fits into a box, in a font of this weight and size.
function clipped(text, font) {
  ruler.font = `${font} ${family}`;
  const fits = part => ruler.measureText(part).width <= WIDTH - 12;
  if (fits(text)) return text;
  let length = Math.min(text.length, 60);
  while (length && !fits(text.slice(0, length) + "…")) length--;
  return text.slice(0, length) + "…";
}

function color(level) {
  const place = level * (COLORS.length - 1), low = Math.min(Math.floor(place), COLORS.length - 2);
  return `rgb(${COLORS[low].map((part, n) => Math.round(part + (COLORS[low + 1][n] - part) * (place - low)))})`;
}

class Drawing {
  constructor(id, heading, boxes, lines, choose) {
    const section = byId(id), half = boxes.reduce((most, box) => Math.max(most, Math.abs(box.x)), 0);
    section.querySelector("h2").textContent = heading;
    this.boxes = boxes;
    this.view = section.querySelector(".view");
    this.width = 2 * (half * COLUMN + MARGIN) + WIDTH;
    this.height = boxes.reduce((most, box) => Math.max(most, box.y), 0) * ROW + HEIGHT + 32;
    this.svg = add(this.view, "svg", {viewBox: `0 0 ${this.width} ${this.height}`});
    for (const box of boxes) Object.assign(box, {left: this.width / 2 + box.x * COLUMN, top: 16 + box.y * ROW, edges: []});
    for (const box of boxes) for (const source of box.reads) this.drawEdge(boxes[source], box);
    boxes.forEach((box, number) => this.drawBox(box, lines(box), () => choose(number, this)));
    this.drawStrip(section.querySelector("canvas"));
    this.chosen = [];
    this.scale = 1;
    this.zoom(Math.max(Math.min((this.view.clientWidth - 18) / this.width, 1), 0.75));
  }

  drawEdge(from, to) {
    const rows = to.y - from.y, y0 = from.top + HEIGHT, y1 = to.top;
    // An edge that skips rows runs in the gap beside the boxes of its column.
    const lane = from.left + (from.left > to.left || (from.left === to.left && from.x >= 0) ? 1 : -1) * COLUMN / 2;
    const bend = (x0, top, x1, bottom) => `C${x0} ${(top + bottom) / 2} ${x1} ${(top + bottom) / 2} ${x1} ${bottom}`;
    const gap = ROW - HEIGHT;
    const route = rows > 1
      ? `${bend(from.left, y0, lane, y0 + gap)}V${y1 - gap}${bend(lane, y1 - gap, to.left, y1)}`
      : bend(from.left, y0, to.left, y1);
    const path = add(this.svg, "path", {d: `M${from.left} ${y0}${route}`, class: rows > 24 ? "far" : ""});
    from.edges.push(path);
    to.edges.push(path);
  }

  drawBox(box, [title, below, tip], choose) {
    const level = heat(box.seconds), fill = box.end ? "#dcebff" : box.seconds ? color(level) : "#f0f2f4";
    box.element = add(this.svg, "g", {transform: `translate(${box.left} ${box.top})`, class: level > 0.7 ? "dark" : ""});
    add(box.element, "rect", {x: -WIDTH / 2, width: WIDTH, height: HEIGHT, rx: box.end ? 17 : 4, fill});
    add(box.element, "text", {y: 14}, clipped(title, "600 12px"));
    add(box.element, "text", {y: 28}, clipped(below, "10.5px"));
    add(box.element, "title", {}, tip);
    box.element.addEventListener("click", choose);
  }

  drawStrip(canvas) {
    Object.assign(canvas, {width: 1, height: 1000});
    const pen = canvas.getContext("2d");
    for (const box of this.boxes.filter(box => box.seconds).sort((a, b) => a.seconds - b.seconds)) {
      pen.fillStyle = color(heat(box.seconds));
      pen.fillRect(0, 1000 * box.top / this.height, 1, Math.max(1000 * HEIGHT / this.height, 3));
    }
    canvas.addEventListener("click", event => {
      this.view.scrollTop = event.offsetY / canvas.clientHeight * this.view.scrollHeight - this.view.clientHeight / 2;
    });
  }

  zoom(factor) {
    const view = this.view, scale = Math.max(Math.min(this.scale * factor, 2), 0.05);
    const middle = view.scrollTop && (view.scrollTop + view.clientHeight / 2) * scale / this.scale - view.clientHeight / 2;
    this.scale = scale;
    this.svg.setAttribute("width", this.width * scale);
    this.svg.setAttribute("height", this.height * scale);
    view.scrollTo((view.scrollWidth - view.clientWidth) / 2, middle);
  }

  mark(numbers, scrolls) {
    for (const element of this.chosen) element.classList.remove("chosen");
    const boxes = numbers.map(number => this.boxes[number]);
    this.chosen = boxes.flatMap(box => [box.element, ...box.edges]);
    for (const element of this.chosen) element.classList.add("chosen");
    if (scrolls && boxes.length) boxes.at(-1).element.scrollIntoView({block: "center", inline: "center"});
  }
}

function list(parent, heading, items, show) {
  if (items.length) add(parent, "h3", {}, heading);
  const shown = items.slice(0, MOST_LISTED), rest = items.slice(MOST_LISTED);
  for (const item of shown) show(parent, item);
  if (!rest.length) return;
  const more = add(parent, "details");
  add(more, "summary", {}, `${rest.length} more`);
  more.addEventListener("toggle", () => rest.splice(0).forEach(item => show(more, item)));
}

const line = (parent, text) => add(parent, "p", {}, text);
const link = (parent, text, action) => add(parent, "button", {}, text).addEventListener("click", action);
const nodeLink = (parent, number) => link(parent, data.model[number].label, () => chooseNode(number));

function stepLink(parent, number) {
  const step = data.steps[number];
  link(parent, `${stepName(step)} · ${duration(step.seconds)}, ${share(step.seconds)}`, () => chooseStep(number));
}

function startDetails(heading) {
  byId("details").replaceChildren();
  byId("details").parentNode.scrollTop = 0;
  add(byId("details"), "h3", {}, heading);
  return byId("details");
}

function chooseNode(number, clickedIn) {
  const node = data.model[number], panel = startDetails(node.label);
  before.mark([number], clickedIn !== before);
  after.mark(node.steps, true);
  line(panel, node.type);
  if (isMeasured && !node.steps.length && !node.end) line(panel, "No step names it: it was folded away, or only changes strides.");
  list(panel, "Weights", node.weights, line);
  list(panel, "Runs in", node.steps, stepLink);
  const reasons = data.declined.filter(each => each.nodes.some(name => name.endsWith(`(${node.label})`)));
  list(panel, "Rules that declined it", reasons, (parent, each) => line(parent, `${each.rule}: ${each.reason}`));
  history.replaceState(null, "", `#node-${number}`);
}

function chooseStep(number, clickedIn) {
  const step = data.steps[number], panel = startDetails(`Step ${stepName(step)}`);
  after.mark([number], clickedIn !== after);
  before.mark(step.members, true);
  line(panel, `${duration(step.seconds)}, ${share(step.seconds)} of a run` + (step.runs > 1 ? `, in ${step.runs} calls` : ""));
  if (step.flops && step.seconds) line(panel, `${(step.flops / step.seconds / 1e9).toFixed(1)} GFLOP/s`);
  if (step.unfused) line(panel, `Not an epilogue: ${step.unfused}.`);
  list(panel, "Stands for", step.members, nodeLink);
  history.replaceState(null, "", `#step-${step.number}`);
}

function stepLines(step) {
  const ops = [...new Set(step.nodes.map(label => label.split(" ")[0]))].join(" ");
  return [step.kernel, `${duration(step.seconds)} ${ops}`, `${stepName(step)}\n${ops}`];
}

for (const step of data.steps) step.members = [];
data.model.forEach((node, number) => {
  node.seconds = node.steps.reduce((sum, step) => sum + data.steps[step].seconds, 0);
  for (const step of node.steps) data.steps[step].members.push(number);
});

document.title = byId("title").textContent = data.title;
byId("totals").textContent = `${amount(data.parameters.count)} parameters · ` +
  (isMeasured ? `${amount(data.flops).replace("B", "G")} FLOP · ${duration(data.seconds)} a run` : "not run");
byId("scale").parentNode.style.display = isMeasured ? "" : "none";
byId("scale").style.background = `linear-gradient(90deg, ${[0, 0.1, 0.3, 0.6, 1].map(at => `${color(Math.sqrt(at))} ${100 * at}%`)})`;
byId("slowest").textContent = duration(slowest);

const nodeCount = data.model.filter(node => !node.end).length;
// A size with a long name would crowd out the others. The side panel has the whole type.
const brief = type => type.replaceAll(" ", "").replace(/(?<=[[,])(?!\d+[\],])[^[\],]{7,}(?=[\],])/g, "?").replace(/\b(f)loat|\b(i)nt|\b(u)int/g, "$1$2$3");
const nodeLines = node => [node.title, brief(node.type), node.label];
const before = new Drawing("before", `Before fusion: ${nodeCount} nodes`, data.model, nodeLines, chooseNode);
const after = new Drawing("after", isMeasured ? `After fusion: ${data.steps.length} steps` : "Not run", data.steps, stepLines, chooseStep);

if (isMeasured) line(startDetails("Click a box"), "A node has the color of the steps that it runs in. Gray nodes have no step of their own.");
else for (const text of ["Steps and times need a run.", ...(data.not_run ?? "Leave out --static.").split("\n")]) line(after.view, text);
const overview = byId("overview"), slowestFirst = [...data.steps.keys()].sort((a, b) => data.steps[b].seconds - data.steps[a].seconds);
list(overview, "Slowest steps", slowestFirst, stepLink);
list(overview, "Measured with", Object.entries(data.fed), (parent, [name, type]) => line(parent, `${name}  ${type}`));
list(overview, "Host ops", data.host_ops, line);
list(overview, "Rules that declined", data.declined, (parent, each) =>
  line(parent, `${each.rule}, ${each.nodes.length}×: ${each.reason}`));

let searched = "", hit = 0;
byId("search").addEventListener("keydown", event => {
  if (event.key !== "Enter") return;
  const text = event.target.value.toLowerCase();
  const hits = [...data.model.keys()].filter(number => data.model[number].label.toLowerCase().includes(text));
  hit = text === searched && hits.length ? (hit + 1) % hits.length : 0;
  searched = text;
  byId("found").textContent = hits.length ? `${hit + 1} of ${hits.length}` : "none";
  if (hits.length) chooseNode(hits[hit]);
});
byId("in").addEventListener("click", () => [before, after].forEach(drawing => drawing.zoom(1.4)));
byId("out").addEventListener("click", () => [before, after].forEach(drawing => drawing.zoom(1 / 1.4)));

const [, kind, wanted] = location.hash.match(/^#(node|step)-(\d+)$/) ?? [];
const position = data.steps.findIndex(step => step.number === Number(wanted));
if (kind === "step" && position >= 0) chooseStep(position);
if (kind === "node" && data.model[wanted]) chooseNode(Number(wanted));
