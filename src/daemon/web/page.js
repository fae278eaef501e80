"use strict";
const overview = JSON.parse(document.getElementById("data").textContent);
const WIDTH = 1000;
const [HOUR, DAY] = [3600, 86400];
// The timeline has a row for only so many tables, and one for all the others.
const TIMELINE_ROWS = 10;

// Names come from files. They reach the page only here, as text nodes.
function fill(node, attributes, children) {
  const escape = (c) => `\\u{${c.codePointAt(0).toString(16)}}`;
  const printable = (text) => text.replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, escape);
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  for (const child of children.flat(2).filter(Boolean)) {
    node.append(typeof child === "string" ? printable(child) : child);
  }
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const drawing = (height, label, ...children) =>
  svg("svg", { viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": label }, ...children);
const caption = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);
const figures = (pairs) =>
  html("dl", {}, pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));

function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
const or = (value, show) => (value == null ? "–" : show(value));
const ms = (value) => `${value.toFixed(2)} ms`;
const rate = (value) => `${Math.round(value / 1e6)} MB/s`;
const times = (gain) => `${gain.toFixed(2)}×`;
const share = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
const clock = (seconds) => new Date(seconds * 1000).toLocaleString();

function seconds(time) {
  const units = [[7200, HOUR, "h"], [120, 60, "min"], [1, 1, "s"], [0, 0.001, "ms"]];
  const [, size, unit] = units.find(([from]) => Math.abs(time) >= from);
  return `${+(time / size).toFixed(1)} ${unit}`;
}

// A table of `rows`, each a list of cells. All but the first `words` columns hold figures.
function grid(headings, rows, words) {
  const cell = (tag) => (content, index) => html(tag, index < words ? {} : { class: "figure" }, content);
  return html("div", { class: "scroll", tabindex: 0 }, html("table", {},
    html("thead", {}, html("tr", {}, headings.map(cell("th")))),
    html("tbody", {}, rows.map((row) => html("tr", {}, row.map(cell("td")))))));
}

function savings({ minute, day, total }) {
  return [
    ["Device time saved, last day", day.gain == null ? "nothing" : seconds(day.saved)],
    ["Gain, last day", or(day.gain, times)],
    ["Gain, last minute", or(minute.gain, times)],
    ["Saved in all", seconds(total.saved)],
  ];
}

// For each of the last `count` periods, a bar for the time without colfs and one for the time with it.
function bars(periods, length, count, name) {
  const first = (Math.floor(overview.time / length) - count + 1) * length;
  const shown = periods.filter(([start]) => start >= first && start <= overview.time);
  const top = Math.max(0.001, ...shown.map(([, t]) => Math.max(t.without, t.reading + t.building)));
  const step = (WIDTH - 80) / count;
  const height = (time) => (80 * time) / top;
  const bar = ([start, { without, reading, building }]) => {
    const x = 70 + ((start - first) / length) * step;
    const part = (kind, offset, below, time) => svg("rect",
      { class: kind, x: x + offset * step, y: 90 - height(below + time), width: 0.4 * step, height: height(time) });
    const text = `${seconds(without)} without colfs, ${seconds(reading)} reading, ${seconds(building)} building`;
    return svg("g", { class: "period" }, svg("title", {}, `From ${clock(start)}: ${text}`),
      part("without", 0, 0, without), part("reading", 0.4, 0, reading), part("building", 0.4, reading, building));
  };
  return drawing(110, `Device time by ${name}`,
    [0, top].map((time) => [
      svg("path", { class: "grid", d: `M70 ${90 - height(time)}H${WIDTH - 10}` }),
      caption(62, 94 - height(time), "end", seconds(time)),
    ]),
    shown.map(bar),
    caption(70, 106, "start", `by ${name}, from ${clock(first)}`),
    caption(WIDTH - 10, 106, "end", "now"));
}

function historyCharts({ hours, days }) {
  if (!days.length) return html("p", {}, "No read has needed the device yet.");
  const key = (kind, text) => html("span", { class: `key ${kind}` }, text);
  return html("div", { class: "history" },
    html("p", {}, "Device time, priced by the seek model:", key("without", "without colfs"),
      key("reading", "reading"), key("building", "building")),
    bars(hours, HOUR, 48, "hour"),
    bars(days, DAY, 90, "day"));
}

function tableList({ tables }) {
  const sorted = tables.toSorted((a, b) => b.device_time.day.without - a.device_time.day.without);
  const list = grid(["Table", "State", "Saved, last day", "Gain", "Extra space", "Unread columns"],
    sorted.map((table) => [
      table.table,
      html("span", { title: table.detail }, table.state.replace("_", " ")),
      seconds(table.device_time.day.saved),
      or(table.device_time.day.gain, times),
      bytes(table.store_bytes),
      or(table.unread_columns, (count) => `${count} of ${table.columns}, ${bytes(table.unread_bytes)}`),
    ]), 2);
  const search = html("input", { type: "search", placeholder: "Find by name or state", "aria-label": "Find a table" });
  search.oninput = () => list.querySelectorAll("tbody tr").forEach((row) => {
    const text = `${row.cells[0].textContent} ${row.cells[1].textContent}`;
    row.hidden = !text.toLowerCase().includes(search.value.toLowerCase());
  });
  return [tables.length > 10 && search, list];
}

function callerList({ callers }) {
  if (!callers.length) return html("p", {}, "Nobody has caused a seek since mounting.");
  return grid(["User", "Program", "Seeks", "From the device", "Device time"],
    callers.map((c) => [c.user, c.program, c.seeks.toLocaleString(), bytes(c.device_bytes), seconds(c.device_seconds)]), 2);
}

function unreadColumns({ unread_columns: largest }, { unread_columns: count, unread_bytes: size }) {
  return count && html("p", { class: "unread" },
    `Nobody reads ${count.toLocaleString()} columns, of about ${bytes(size)}. The largest: `,
    largest.map(([name, size]) => `${name} (${bytes(size)})`).join(", "));
}

function verdictText({ worthwhile, reason, device_hours_saved_per_day: hours, bytes: size, build_seconds: building }) {
  if (worthwhile == null) return "Only observing, and there are too few queries to tell.";
  if (!worthwhile) return `Not worth it here: ${reason}.`;
  return `Worth it: about ${hours.toFixed(2)} device hours a day saved, for ${bytes(size)} and ${seconds(building)} of building.`;
}

function usage({ counters: c, estimated }) {
  const note = estimated ? " (estimate)" : "";
  return [
    [`Reads${note}`, c.reads.toLocaleString()],
    [`Cache hits${note}`, share(c.cache_hits, c.reads)],
    ["Seeks", c.seeks.toLocaleString()],
    ["From the device", bytes(c.device_bytes)],
    ["Prefetch used", bytes(c.bytes_prefetch_used)],
    ["Prefetch wasted", bytes(c.bytes_prefetch_wasted)],
  ];
}

function seekCurve({ model, live }) {
  const points = model?.forward.points ?? [];
  const all = [...points, ...live.forward.map((seek) => [seek.distance, seek.ms])];
  if (!all.length) return html("p", {}, "No seek has been measured yet.");
  const last = Math.max(22, Math.ceil(Math.log2(Math.max(...all.map((point) => point[0])))));
  const top = 1.15 * Math.max(0.01, ...all.map((point) => point[1]));
  const x = (distance) => 70 + ((Math.log2(Math.max(distance, 4096)) - 12) / (last - 12)) * (WIDTH - 100);
  const y = (time) => 150 - (140 * time) / top;
  const shapes = [0, top / 2, top].map((time) => [
    svg("path", { class: "grid", d: `M70 ${y(time)}H${WIDTH - 30}` }),
    caption(62, y(time) + 4, "end", ms(time)),
  ]);
  for (let power = 12; power <= last; power += last > 32 ? 4 : 2) {
    shapes.push(caption(x(2 ** power), 168, "middle", bytes(2 ** power)));
  }
  shapes.push(svg("polyline", { class: "model", points: points.map(([d, t]) => [x(d), y(t)]).join(" ") }));
  for (const seek of live.forward) {
    const title = svg("title", {}, `${bytes(seek.distance)}: ${ms(seek.ms)}, ${seek.samples} timed`);
    shapes.push(svg("circle", { class: "live", cx: x(seek.distance), cy: y(seek.ms), r: 4 }, title));
  }
  return [
    html("p", {}, "A forward seek by distance. The line is the model; the dots are timed from real reads."),
    drawing(175, "Seek time by distance", ...shapes),
  ];
}

function networkSection({ role, path, network }) {
  const { model } = network;
  return html("section", { class: "device" },
    html("h2", {}, `Network of ${path ?? `the ${role}`}`),
    figures([
      ["Requests", network.requests.toLocaleString()],
      ["Fetched", bytes(network.bytes_fetched)],
      ["Failed", network.failures.toLocaleString()],
      ["A request, lately", or(network.request_ms, ms)],
      ["First byte, model", or(model?.first_byte_ms, ms)],
      ["Bandwidth, one / all", or(model, (m) => `${rate(m.bytes_per_second)} / ${rate(m.total_bytes_per_second)}`)],
    ]));
}

function deviceSection(device) {
  if (device.network) return networkSection(device);
  const { role, path, kernel, model, live } = device;
  const both = (timed, modelled, show) => `${or(timed, show)} / ${or(modelled, show)}`;
  return html("section", { class: "device" },
    html("h2", {}, `Device of ${path ?? `the ${role}`}${kernel ? `: ${kernel.name}` : ""}`),
    figures([
      ["Backward seek, live / model", both(live.backward?.ms, model?.backward_ms, ms)],
      ["Bandwidth, live / model", both(live.bytes_per_second, model?.bytes_per_second, rate)],
      ["Kernel's count of reads", or(kernel, (k) => `${k.reads.toLocaleString()}, ${bytes(k.read_bytes)}`)],
    ]),
    seekCurve(device));
}

// Widths go by the square root of size, or one large column would hide all the others.
const breadth = ([, size]) => Math.sqrt(Math.max(size, 1));

function strip(kind, items, scale) {
  let x = 0;
  const cells = items.map((item, index) => {
    const width = breadth(item) * scale;
    const title = ([item[0]].flat().join(", ") || "the footer") + (item[1] ? ` (${bytes(item[1])})` : "");
    const box = { class: index % 2 ? "cell odd" : "cell", x, y: 1, width, height: 26 };
    x += width;
    return svg("rect", box, svg("title", {}, title));
  });
  return { cells, node: html("div", { class: kind }, drawing(28, `Columns ${kind}`, cells)) };
}

function layouts({ patterns, before, after }, isBuilt) {
  const total = (items) => items.reduce((sum, item) => sum + breadth(item), 0);
  const scale = WIDTH / Math.max(total(before), total(after));
  const [source, layout] = [strip("before", before, scale), strip("after", after, scale)];
  const option = (p) => html("option", {}, `${Math.round(p.heat)} visits: ${p.columns.slice(0, 30).join(", ")}`);
  const chooser = html("select", { "aria-label": "The pattern to light up" }, patterns.map(option));
  const cost = html("p", {});
  chooser.onchange = () => {
    const { columns, pieces, costs } = patterns[chooser.selectedIndex];
    const [wanted, read] = [new Set(columns), new Set(pieces)];
    source.cells.forEach((cell, index) => cell.classList.toggle("lit", wanted.has(before[index][0])));
    layout.cells.forEach((cell, index) => cell.classList.toggle("lit", read.has(index)));
    cost.textContent = costs
      ? `Modelled for this pattern: ${ms(costs.source_ms)} a row group before, ${ms(costs.layout_ms)} after.`
      : "";
  };
  if (patterns.length) chooser.onchange();
  return [
    patterns.length && chooser,
    html("p", {}, `Before: ${before.length.toLocaleString()} columns as the files have them`),
    source.node,
    after.length && html("p", {}, `After: the columns ${isBuilt ? "in the layout" : "that a layout would hold"}`),
    after.length && layout.node,
    cost,
  ];
}

function tableSection(view, index) {
  const table = overview.status.tables.find((table) => table.table === view.table);
  return table && html("details", { class: "table", ...(index === 0 && { open: "" }) },
    html("summary", {}, html("h3", {}, table.table)),
    html("p", {}, table.detail),
    figures([
      ...savings(table.device_time).slice(0, 3),
      ["Predicted on a cold cache", or(table.predicted_gain, times)],
      ["Files with layouts", `${table.files_optimized}${table.files ? ` of ${table.files}` : ""}`],
      ...(table.groups ? [["Groups of small files", `${table.groups}, of ${table.files_in_groups} files`]] : []),
      ["Extra space", bytes(table.store_bytes)],
      ...usage(table).slice(1, 4),
    ]),
    historyCharts(view.history),
    layouts(view, table.files_optimized > 0),
    unreadColumns(view, table));
}

function timeline({ swaps, time, status }) {
  if (!swaps.length) return html("p", {}, "No layout has been swapped in yet.");
  const start = Math.min(time - status.uptime_seconds, ...swaps.map((swap) => swap.time));
  const all = [...new Set(swaps.map((swap) => swap.table))];
  const others = all.length > TIMELINE_ROWS ? [`${all.length - TIMELINE_ROWS} other tables`] : [];
  const tables = [...all.slice(0, TIMELINE_ROWS), ...others];
  const x = (when) => 170 + ((when - start) / (time - start)) * (WIDTH - 180);
  const y = (row) => 12 + 20 * Math.min(row, TIMELINE_ROWS);
  const bottom = 20 * tables.length + 18;
  return drawing(bottom + 4, "The latest swaps",
    tables.map((table, row) => [
      caption(160, y(row) + 4, "end", table.slice(-24)),
      svg("path", { class: "grid", d: `M170 ${y(row)}H${WIDTH - 10}` }),
    ]),
    swaps.map((swap) => svg("circle", { class: "swap", cx: x(swap.time), cy: y(all.indexOf(swap.table)), r: 4 },
      svg("title", {}, `${clock(swap.time)}: ${swap.path}${swap.files > 1 ? ` and ${swap.files - 1} more` : ""}, ${bytes(swap.bytes)}`))),
    caption(170, bottom, "start", clock(start)),
    caption(WIDTH - 10, bottom, "end", clock(time)));
}

const { status: mount, tables } = overview;
const hidden = mount.tables.length - tables.length;
fill(document.body, {}, [
  html("h1", {}, `colfs on ${mount.source}`),
  html("p", {}, `As of ${clock(overview.time)}. `, mount.paused && "Optimising is paused. ",
    mount.building && `Building ${mount.building.path}.`),
  mount.verdict && html("p", { class: "verdict" }, verdictText(mount.verdict)),
  figures(savings(mount.device_time)),
  historyCharts(overview.history),
  figures([...usage(mount), ["Layouts", `${mount.files_optimized}, ${bytes(mount.store_bytes - mount.cache.bytes)}`],
    ...(mount.cache.files ? [["Column cache", `${mount.cache.files} files, ${bytes(mount.cache.bytes)}`]] : [])]),
  html("section", { class: "tables" }, html("h2", {}, "Tables"),
    tables.length ? tableList(mount) : html("p", {}, "No table has been read yet."),
    hidden > 0 && html("p", {}, `The ${tables.length} busiest follow in detail. colfs explain describes any other.`),
    tables.map(tableSection)),
  html("section", { class: "callers" }, html("h2", {}, "Who causes the seeks"), callerList(mount)),
  mount.devices.map(deviceSection),
  html("section", { class: "swaps" }, html("h2", {}, "Swaps"), timeline(overview)),
]);
