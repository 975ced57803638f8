// The choice of model.

import { getModels } from "./api.js";
import { byId, element, updateChildren } from "./dom.js";
import { recall, remember } from "./storage.js";

const select = byId("model");
select.onchange = () => remember("model", select.value);

/** Or "", while there is none. */
export const chosenModel = () => select.value;

/** The server looks through its disks for this, so it is asked only when something has changed. */
export async function refreshModels() {
  const models = await getModels();
  const wanted = select.value || recall("model");
  const chosen = models.find((m) => m.id === wanted) ?? models.find((m) => m.loaded) ?? models[0];
  const label = ({ id, loaded }) => (loaded && models.length > 1 ? `${id} (loaded)` : id);
  updateChildren(select, models.map((model) => element("option", { value: model.id }, label(model))));
  select.value = chosen?.id ?? "";
  select.hidden = !chosen;
}
