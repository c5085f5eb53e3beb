// Making nodes. Names come from bundles and devices, so they enter the document only as text.

export const $ = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    // The page's policy refuses a style attribute, and allows the property.
    if (key === "style") Object.assign(node.style, value);
    else node.setAttribute(key, value);
  }
  node.append(...children);
  return node;
}

export const element = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);

export const shape = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Text that may wrap between the parts of a long name, and so need not wrap inside a word.
export const wrapping = (text) =>
  element("span", {}, ...text.split(/(?<=[.+_/])(?=[^\d\s])/).flatMap((part) => [part, element("wbr", {})]));

// Like replaceChildren, but what has not changed stays in place, with its focus, selection or open list.
export function show(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(child);
    else if (old.cloneNode().isEqualNode(child.cloneNode())) show(old, [...child.childNodes]);
    else old.replaceWith(child);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

// An element with nothing to say is hidden.
export function say(id, text) {
  show($(id), text ? [wrapping(text)] : []);
  $(id).hidden = !text;
}

// `options` are pairs of a value and a label.
export function offer(id, options, chosen) {
  show($(id), options.map(([value, label]) => element("option", { value }, label)));
  if ($(id).value !== chosen) $(id).value = chosen;
}

export function onClick(id, selector, act) {
  $(id).addEventListener("click", ({ target }) => {
    const found = target.closest(selector);
    if (found) act(found.dataset);
  });
}
