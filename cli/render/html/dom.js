"use strict";
// Strings only ever become text nodes.

const data = JSON.parse(document.getElementById("data").textContent);
const KINDS = ["inserted", "removed", "changed", "moved"];
const MARKS = { inserted: "+", removed: "\u2212", changed: "~", moved: "\u2195" };

const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const press = (node, on) => node.setAttribute("aria-pressed", on);

function el(tag, classes, ...children) {
  const node = document.createElement(tag);
  if (classes) node.className = classes;
  node.append(...children.filter(Boolean));
  return node;
}

function button(classes, action, ...children) {
  const node = el("button", classes, ...children);
  node.addEventListener("click", action);
  return node;
}

function titled(node, title) {
  node.title = title;
  return node;
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

// The keyboard's focus stays at that place.
function replace(node, nodes) {
  const hadFocus = node === document.activeElement;
  node.replaceWith(...nodes);
  if (!hadFocus) return;
  if (nodes[0].tabIndex < 0) nodes[0].tabIndex = -1;
  nodes[0].focus({ preventScroll: true });
}

// Tab stops at one of the group's buttons, and the arrow keys move among them.
function oneTabStop(group, columns = 1) {
  const buttons = () => [...group.querySelectorAll("button")];
  const stopAt = (stop) => buttons().forEach((node) => (node.tabIndex = node === stop ? 0 : -1));
  stopAt(buttons()[0]);
  group.addEventListener("focusin", (event) => stopAt(event.target));
  group.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    buttons()[buttons().indexOf(event.target) + step]?.focus();
  });
  return group;
}

// Builds a page of nodes now, and the next when the reader gets there.
function lazily(items, build, page, from = 0) {
  const nodes = items.slice(from, from + page).map(build);
  const left = items.length - from - page;
  if (left > 0) {
    const watcher = new IntersectionObserver((seen) => seen.some((each) => each.isIntersecting) && more.click());
    const extend = () => {
      watcher.disconnect();
      replace(more, lazily(items, build, page, from + page));
    };
    const more = button("gap more", extend, `${number(left)} more`);
    watcher.observe(more);
    nodes.push(more);
  }
  return nodes;
}

const hue = (pass) => `hue${data.steps.findIndex((step) => step.pass === pass) % 6}`;
