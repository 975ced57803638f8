// Starts the page: a chat (chat.js) beside a picture of the machine (monitor.js).

import { startChat } from "./chat.js";
import { byId } from "./dom.js";
import { startMonitor } from "./monitor.js";

byId("show-monitor").onclick = ({ target }) => {
  target.setAttribute("aria-pressed", byId("app").classList.toggle("shows-monitor"));
};

startChat();
startMonitor();
