import { ask } from "./agent.js";

console.log(await ask("Is Rome warm?"));
