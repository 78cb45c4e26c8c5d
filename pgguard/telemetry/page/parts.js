// Clients choose much of the text shown here, so it only ever enters the page as text nodes.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

export const badge = (text, tone = "") => element("span", `badge ${tone}`, text);
export const line = (className, ...children) => element("div", className, ...children);
export const number = (value) => value.toLocaleString("en");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

export function button(id, label, onClick) {
  const node = Object.assign(element("button", "", label), { id, type: "button" });
  node.addEventListener("click", () => onClick(node));
  return node;
}

// It stays open, and keeps the focus, when its table is drawn again.
const opened = new Set();
export function disclosure(id, label, ...children) {
  const summary = Object.assign(element("summary", "", label), { id });
  const details = element("details", "", summary, ...children);
  details.open = opened.has(id);
  summary.addEventListener("click", () => opened[details.open ? "delete" : "add"](id));
  return details;
}

export function duration(seconds) {
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${Math.floor(seconds % 60)}s` : `${Math.floor(seconds)}s`;
}

// Measured on the proxy's clock, since the reader's may differ.
export const secondsSince = (time, status) =>
  Math.max(0, Date.parse(status.now) - Date.parse(time)) / 1000;

// A column is {title, className, key, cell}. `words` gives what the filter may find in a row.
export class Table {
  #sorted = null;
  #direction = 1;
  #latest = null;

  constructor(id, columns, words, whenEmpty, rowClass = () => "") {
    Object.assign(this, { body: byId(id), columns, words, whenEmpty, rowClass });
    this.headings = columns.map((column, index) => {
      const sort = button(`${id}-sort-${index}`, column.title, () => this.#sortBy(column));
      return Object.assign(element("th", column.className, sort), { scope: "col" });
    });
    this.body.previousElementSibling.append(element("tr", "", ...this.headings));
    byId("filter").addEventListener("input", () => this.#draw());
  }

  show(rows, status) {
    this.#latest = { rows, status };
    this.#draw();
  }

  // Numbers begin with the largest. A third click brings back the proxy's order.
  #sortBy(column) {
    const first = column.className.includes("number") ? -1 : 1;
    if (this.#sorted !== column) [this.#sorted, this.#direction] = [column, first];
    else if (this.#direction === first) this.#direction = -first;
    else this.#sorted = null;
    const order = this.#direction > 0 ? "ascending" : "descending";
    this.headings.forEach((heading, index) => {
      heading.ariaSort = this.columns[index] === this.#sorted ? order : null;
    });
    this.#draw();
  }

  #draw() {
    if (!this.#latest) return;
    const { rows, status } = this.#latest;
    const wanted = byId("filter").value.toLowerCase().split(/\s+/);
    const kept = rows.filter((row) => {
      const text = this.words(row).flat().filter(Boolean).join(" ").toLowerCase();
      return wanted.every((word) => text.includes(word));
    });
    if (this.#sorted) {
      const key = (row) => this.#sorted.key(row, status);
      const compare = (a, b) => (typeof a === "string" ? a.localeCompare(b) : a - b);
      kept.sort((a, b) => this.#direction * compare(key(a), key(b)));
    }
    const focused = this.body.contains(document.activeElement) && document.activeElement.id;
    this.body.replaceChildren(...kept.map((row) =>
      element("tr", this.rowClass(row), ...this.columns.map((column) =>
        element("td", column.className, ...[column.cell(row, status)].flat())))));
    if (!kept.length) {
      const note = rows.length ? "Nothing matches the filter." : this.whenEmpty;
      const cell = element("td", "quiet empty", note);
      cell.colSpan = this.columns.length;
      this.body.append(element("tr", "", cell));
    }
    if (focused) byId(focused)?.focus({ preventScroll: true });
  }
}
