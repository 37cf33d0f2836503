// Building the page. Data only ever becomes text nodes and attribute values.

/** An element. `on…` attributes are handlers; children may be nested lists, or null or false. */
export const h = (tag, attributes, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const byId = (id) => document.getElementById(id);

export const fill = (parent, ...children) => parent.replaceChildren(...nodes(children));

/** As `fill`, keeping the nodes that stay, so that focus, selection and scrolling survive. */
export function patch(parent, ...children) {
  const wanted = nodes(children);
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
  wanted.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element) update(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
}

function update(old, node) {
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = node.onclick;
  patch(old, ...node.childNodes);
}

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

const isPresent = (value) => value != null && value !== false;

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter(isPresent)
    .map((child) => (child instanceof Node ? child : new Text(child)));
