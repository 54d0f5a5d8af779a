"use strict";
const byId = (id) => document.getElementById(id);
const { report, drawing } = JSON.parse(byId("data").textContent);
const sectionColour = (index) => ["#d9822b", "#2f7ed8", "#3f9c5a", "#9b59b6"][index % 4];

// All text reaches the page as text nodes, so a name is never markup.
function add(parent, tag, text = "", className = "") {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text;
  if (className) element.className = className;
  return element;
}

function timeText(us) {
  return us < 1e3 ? `${us.toFixed(1)} \u00b5s` : us < 1e6 ? `${(us / 1e3).toFixed(2)} ms` : `${(us / 1e6).toFixed(2)} s`;
}
const shareText = (share) => (share ? `${(100 * share).toFixed(1)}%` : "");
const countText = (count) => String(Math.round(count * 10) / 10);
function amountText(amount) {
  if (!amount) return "";
  const power = Math.max(0, Math.min(5, Math.floor(Math.log10(amount) / 3)));
  return `${(amount / 1000 ** power).toPrecision(3)} ${" kMGTP"[power]}`.trim();
}

const scopes = report.scopes.map((scope) => ({ ...scope, children: [] }));
scopes.forEach((scope, id) => {
  const parent = scopes[scope.parent];
  scope.depth = parent ? parent.depth + 1 : 0;
  scope.name = !parent ? "(model)" : scope.path.startsWith(parent.path + ".") ? scope.path.slice(parent.path.length + 1) : scope.path;
  const isUsed = drawing.sections.some(({ modules }) => modules[id][2] > 0 || modules[id][3] > 0);
  if (parent && isUsed) parent.children.push(id);
});

function showHeader() {
  document.title = byId("title").textContent = report.title;
  byId("device").textContent = report.device;
  drawing.sections.forEach(({ name }, index) => {
    const section = report.sections[name];
    const card = add(byId("totals"), "div");
    card.style.borderColor = sectionColour(index);
    const { elapsed_us: elapsed, device_us: device } = section;
    add(card, "b", `${name}: ${elapsed ? `${timeText(elapsed)} elapsed` : timeText(device)}`);
    const parts = [`${countText(section.device_ops)} ops`];
    for (const key of [...(elapsed ? ["device"] : []), "gap", "stall", "upload", "unattributed"]) {
      if (section[`${key}_us`]) parts.push(`${key} ${timeText(section[`${key}_us`])}`);
    }
    if (section.calls > 1) parts.push(`mean of ${section.calls} calls`);
    add(card, "p", parts.join(" \u00b7 "), "faint");
    for (const finding of section.findings) add(byId("findings"), "li", `${name}: ${finding.text}`);
  });
  for (const warning of report.warnings) add(byId("findings"), "li", warning);
}

function showModules() {
  const totals = drawing.sections.map(({ name }) => report.sections[name].device_us);
  const width = (us) => `${(80 * us) / (Math.max(...totals) || 1)}%`;
  function show(id, container, opens) {
    const scope = scopes[id];
    const row = add(container, "button", "", "module");
    row.title = scope.path;
    add(row, "span", scope.name).style.paddingLeft = `${14 * scope.depth}px`;
    const bars = add(row, "div");
    drawing.sections.forEach(({ name, modules }, index) => {
      const [time, self, shared, ops] = modules[id];
      const bar = add(bars, "div", "", "bar");
      bar.title = `${name}: ${countText(ops)} ops, ${timeText(self)} its own, ${timeText(shared)} shared`;
      for (const us of [time, shared]) Object.assign(add(bar, "i").style, { width: width(us), color: sectionColour(index) });
      add(bar, "span", time ? `${timeText(time)} (${shareText(time / totals[index])})` : shared ? "fused" : "");
    });
    if (!scope.children.length) return;
    const inner = add(container, "div");
    const setOpen = (open) => {
      row.setAttribute("aria-expanded", open);
      inner.replaceChildren();
      if (open) for (const child of scope.children) show(child, inner, opens && isDominant(child));
      opens = false;
    };
    row.onclick = () => setOpen(!inner.firstChild);
    setOpen(opens);
  }
  // At first, only the wrappers that hold nearly everything are open.
  const isDominant = (id) => drawing.sections.some(({ modules }, index) => modules[id][0] > 0.8 * totals[index]);
  show(0, byId("modules"), true);
}

function showRanks() {
  for (const [name, rows] of Object.entries(report.slowest_ranks ?? {})) {
    add(add(byId("ranks"), "h2", `Ranks in ${name}`), "span", "The modules that take 1% of a call or more.", "faint");
    const table = add(add(byId("ranks"), "div", "", "wide"), "table");
    const addRow = (tag, cells) => {
      const line = add(table, "tr");
      cells.forEach((text, column) => (add(line, tag, text, column ? "number" : "").title = text));
    };
    addRow("th", ["module", "slowest rank", "device", "fastest rank", "device"]);
    const whole = rows.reduce((most, row) => Math.max(most, row.device_us), 0);
    for (const row of rows.filter(({ device_us }) => device_us >= 0.01 * whole)) {
      addRow("td", [row.path || "(model)", row.rank, timeText(row.device_us), row.fastest_rank, timeText(row.fastest_us)]);
    }
  }
}

function showTimeline() {
  const canvas = byId("timeline");
  const [ROW, AXIS, MOST_LEVELS] = [18, 18, 8];
  let lanes, total, from, to;

  // A lane is a level of modules, or the ops, of one stream.
  function choose(index) {
    const { spans, events } = drawing.sections[index];
    const byKey = new Map();
    const put = (item, level, name, detail) => {
      const key = [item[2], item[3], level];
      if (!byKey.has(String(key))) byKey.set(String(key), { key, items: [] });
      byKey.get(String(key)).items.push({ start: item[0], end: item[0] + item[1], name, detail });
    };
    for (const span of spans) {
      const scope = scopes[span[4]];
      if (scope.depth <= MOST_LEVELS) put(span, scope.depth, scope.name, [scope.path]);
    }
    const texts = drawing.texts;
    for (const event of events) put(event, MOST_LEVELS + 1, texts[event[4]], [texts[event[5]], texts[event[6]]]);
    lanes = [...byKey.values()].sort((a, b) => a.key[0] - b.key[0] || a.key[1] - b.key[1] || a.key[2] - b.key[2]);
    for (const lane of lanes) lane.items.sort((a, b) => a.start - b.start);
    total = events.reduce((end, event) => Math.max(end, event[0] + event[1]), 0) || 1;
    view(0, total);
  }

  const hues = new Map();
  function colourOf(name, isOp) {
    if (!hues.has(name)) hues.set(name, [...name].reduce((hue, letter) => (hue * 31 + letter.charCodeAt(0) * 7) % 360, 0));
    return `hsl(${hues.get(name)} ${isOp ? "60% 62%" : "35% 78%"})`;
  }

  // It fills at most one rectangle for each pixel of a lane, however many kernels there are.
  function draw() {
    const [width, height, ratio] = [canvas.clientWidth, AXIS + ROW * lanes.length, window.devicePixelRatio];
    Object.assign(canvas, { width: width * ratio, height: height * ratio }).style.height = `${height}px`;
    const pen = canvas.getContext("2d");
    pen.scale(ratio, ratio);
    pen.font = "11px system-ui, sans-serif";
    const x = (time) => ((time - from) / (to - from)) * width;
    pen.fillStyle = "#888";
    for (let tick = 0; tick < 8; tick++) {
      pen.fillRect((tick * width) / 8, 0, 1, AXIS - 4);
      pen.fillText(tick ? `+${timeText(((to - from) * tick) / 8)}` : timeText(from), (tick * width) / 8 + 4, 12);
    }
    lanes.forEach(({ key, items }, row) => {
      let drawn = -1;
      for (const item of items) {
        if (item.start > to) break;
        const [left, right] = [Math.max(x(item.start), 0), Math.min(x(item.end), width)];
        if (item.end < from || right <= drawn) continue;
        const size = Math.max(right - left - 0.5, 1);
        drawn = left + size;
        pen.fillStyle = colourOf(item.name, key[2] > MOST_LEVELS);
        pen.fillRect(left, AXIS + row * ROW, size, ROW - 1);
        if (size < 16) continue;
        pen.fillStyle = "#111";
        pen.fillText(item.name.replace("aten::", "").slice(0, Math.floor((size - 4) / 6.5)), left + 3, AXIS + row * ROW + 12, size - 4);
      }
    });
  }

  function view(start, length) {
    length = Math.min(Math.max(length, 0.01), total);
    from = Math.min(Math.max(start, 0), total - length);
    to = from + length;
    byId("range").textContent = `${timeText(length)} of ${timeText(total)}`;
    draw();
  }
  const zoom = (at, factor) => view(from + at * (to - from) * (1 - factor), (to - from) * factor);
  const move = (share) => view(from + share * (to - from), to - from);

  canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    zoom(event.offsetX / canvas.clientWidth, Math.exp(event.deltaY / 400));
  }, { passive: false });
  canvas.ondblclick = () => view(0, total);
  canvas.onkeydown = ({ key }) => {
    if (key === "+" || key === "-") zoom(0.5, key === "+" ? 0.5 : 2);
    if (key === "ArrowLeft" || key === "ArrowRight") move(key === "ArrowLeft" ? -0.2 : 0.2);
  };
  canvas.onpointermove = (event) => {
    if (event.buttons) return move(-event.movementX / canvas.clientWidth);
    const pixel = (to - from) / canvas.clientWidth;
    const time = from + event.offsetX * pixel;
    const item = lanes[Math.floor((event.offsetY - AXIS) / ROW)]?.items.find(({ start, end }) => start <= time && time <= end + pixel);
    const parts = item ? [item.name, timeText(item.end - item.start), ...item.detail] : ["\u00a0"];
    byId("pointed").textContent = parts.filter(Boolean).join(" \u00b7 ");
  };
  window.addEventListener("resize", draw);
  for (const { name } of drawing.sections) add(byId("section"), "option", name);
  byId("section").onchange = () => choose(byId("section").selectedIndex);
  choose(0);
}

function linkToCode(cell, code) {
  const link = Object.assign(document.createElement("a"), { textContent: cell.textContent, title: code });
  link.href = "file:///" + code.replace(/^\/+|:\d+$/g, "").split("/").map(encodeURIComponent).join("/");
  cell.replaceChildren(link);
}

function showTable() {
  const PAGE = 100;
  const columns = [
    ["section", "section"], ["module", "module"], ["op", "name"], ["device", "device_us", timeText],
    ["count", "device_ops", countText], ["gaps", "gap_us", timeText], ["FLOPs", "flops", amountText],
    ["bytes", "bytes", amountText], ["matmul rate", "matmul_share", shareText], ["bandwidth", "bandwidth_share", shareText],
    ["shapes", "shapes"], ["source", "where"],
  ];
  const rows = drawing.sections.flatMap(({ name }) => report.sections[name].operators.map((row) => {
    const paths = (row.shared_by.length ? row.shared_by : [row.module]).map((path) => (path === "" ? "(model)" : path));
    const module = (paths.length > 1 ? "shared: " : "") + paths.join(" + ");
    const words = [name, module, row.name, row.kernel, row.shapes, row.where].join(" ").toLowerCase();
    return Object.assign(row, { section: name, module, words });
  }));
  // The end of a path says more than its start.
  const shorteners = {
    where: (line) => line.split("/").pop(),
    module: (path) => (path.length > 34 && /^\S+\.\S+$/.test(path) ? `\u2026${path.slice(-33)}` : path),
  };
  let shown = PAGE;

  function fill() {
    const terms = byId("search").value.toLowerCase().split(" ");
    const found = rows.filter((row) => terms.every((term) => row.words.includes(term)));
    byId("matches").textContent = `${found.length} of ${rows.length} rows`;
    byId("more").hidden = found.length <= shown;
    byId("rows").replaceChildren();
    for (const row of found.slice(0, shown)) {
      const line = add(byId("rows"), "tr");
      for (const [, key, format] of columns) {
        const text = (format ?? shorteners[key] ?? String)(row[key]);
        add(line, "td", text, format ? "number" : "").title = format ? "" : (key === "name" && row.kernel) || row[key];
        if (key === "name" && row.code) linkToCode(line.lastChild, row.code);
      }
    }
  }

  for (const [title, key, format] of columns) {
    const header = add(byId("columns"), "th", title, format ? "number" : "");
    header.tabIndex = 0;
    header.onkeydown = (event) => event.key === "Enter" && header.click();
    header.onclick = () => {
      const was = header.getAttribute("aria-sort");
      const sign = (was ? was === "descending" : !format) ? 1 : -1;
      for (const other of byId("columns").children) other.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      rows.sort((a, b) => sign * (a[key] < b[key] ? -1 : a[key] > b[key] ? 1 : 0));
      fill();
    };
  }
  byId("search").oninput = () => { shown = PAGE; fill(); };
  byId("more").onclick = () => { shown += 5 * PAGE; fill(); };
  byId("columns").children[3].click();
}

showHeader();
showModules();
showRanks();
showTimeline();
showTable();
