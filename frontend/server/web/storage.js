// What outlasts a reload. It belongs to the tab, so another program that later gets this port
// finds nothing.

const PREFIX = "ntx.1."; // with the version of what is stored

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name));
  } catch {
    return null; // the browser is set to store nothing
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch (error) {
    console.warn(`the ${name} will not outlast a reload: ${error}`);
  }
}
