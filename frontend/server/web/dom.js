// Builds the page's nodes. A string always becomes text: nothing here or elsewhere parses HTML.

export const byId = (id) => document.getElementById(id);

/** `children` are nodes and strings, or lists of them. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) node.append(child);
  return node;
}

/** Keeps the children that have not changed, and with them any selection or scrolling. */
export function updateChildren(parent, children) {
  const old = [...parent.childNodes];
  children.forEach((child, i) => {
    if (!old[i]) parent.append(child);
    else if (!old[i].isEqualNode(child)) old[i].replaceWith(child);
  });
  for (const surplus of old.slice(children.length)) surplus.remove();
}

/** Browsers lend the clipboard only to pages from localhost or over HTTPS. */
export function copyButton(getText) {
  const button = element("button", { hidden: !navigator.clipboard }, "Copy");
  button.onclick = async () => {
    await navigator.clipboard.writeText(getText());
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return button;
}
