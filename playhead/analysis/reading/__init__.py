"""One exchange into a step, with the facts and the findings that it shows by itself."""
