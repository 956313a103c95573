// Loads the scripts of all pages. live.js must come first, because it remembers the page before others change it.
// tables.js comes last, because it measures what the others have written.
import "./live.js";
import "./charts.js";
import "./controls.js";
import "./folds.js";
import "./hints.js";
import "./job-form.js";
import "./steps.js";
import "./times.js";
import "./tables.js";
