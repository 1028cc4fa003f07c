// The words of a search, and their highlights.

const wordsOf = (search) => search.toLowerCase().split(/\s+/).filter(Boolean);

// A word may run across several elements, as `cast(X=` does.
function highlight(node, words) {
  if (!words.length) return node;
  const walker = document.createTreeWalker(node, NodeFilter.SHOW_TEXT);
  const parts = [];
  while (walker.nextNode()) parts.push(walker.currentNode);
  const whole = parts.map((part) => part.data).join("");
  const isHit = new Uint8Array(whole.length);
  for (const word of words) {
    const literal = new RegExp(word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
    for (const { index } of whole.matchAll(literal)) isHit.fill(1, index, index + word.length);
  }
  let from = 0;
  for (const part of parts) {
    const end = from + part.length;
    const runs = [];
    for (let to = from + 1; to <= end; to++) {
      if (to < end && isHit[to] === isHit[from]) continue;
      runs.push(isHit[from] ? el("span", "hit", whole.slice(from, to)) : whole.slice(from, to));
      from = to;
    }
    part.replaceWith(...runs);
  }
  return node;
}
