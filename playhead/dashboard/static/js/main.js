// live.js goes first: it notes the page as it was served.
import "./live.js";
import "./charts.js";
import "./controls.js";
import "./folds.js";
import "./replay.js";
import "./steps.js";
import "./times.js";
