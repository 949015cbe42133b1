// All text, the user's and the model's, enters the page as text nodes and never as markup.

export const byId = id => document.getElementById(id);

export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** Leaves equal text alone, so that a screen reader does not repeat it and a selection stays. */
export function setText(node, text) {
  if (node.textContent != text) node.textContent = text;
}
