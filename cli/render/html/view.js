// What the reader has picked. The address holds it, so that it survives a reload and can be shared.

// Each is a text. `kinds` is a list with commas, and `peak` is the side whose op at the memory peak is shown.
const DEFAULTS = {
  tab: "",
  search: "",
  kinds: "",
  pass: "",
  reason: "",
  fold: data.full ? "no" : "yes",
  peak: "",
  rank: String(data.rank),
  tensor: "",
};
const view = {};
const watchers = [];
let typingIn = null;

// Calls `show` now, and whenever one of these keys of the view changes.
function watch(keys, show) {
  watchers.push({ keys, show });
  show();
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const differing = Object.keys(DEFAULTS).filter((key) => view[key] !== (given.get(key) ?? DEFAULTS[key]));
  for (const key of differing) view[key] = given.get(key) ?? DEFAULTS[key];
  for (const { keys, show } of watchers) if (keys.some((key) => differing.includes(key))) show();
}

// What is typed into one box without a break is one step of the history.
function changeView(changes, box = null) {
  const pairs = Object.entries({ ...view, ...changes }).filter(([key, value]) => value !== DEFAULTS[key]);
  const fragment = `#${new URLSearchParams(pairs)}`;
  if (fragment === (location.hash || "#")) return;
  history[box && box === typingIn ? "replaceState" : "pushState"](null, "", fragment);
  typingIn = box;
  readAddress();
}

function bindBox(box, key, change = changeView) {
  box.addEventListener("input", () => change({ [key]: box.value }, box));
  watch([key], () => box.value !== view[key] && (box.value = view[key]));
}

readAddress();
addEventListener("popstate", () => {
  typingIn = null;
  readAddress();
});
