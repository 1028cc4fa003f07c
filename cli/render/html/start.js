showSummary();
if (data.curves) showChart();
showSteps();
if (data.mesh) showMesh();
else byId("mesh").hidden = true;
if (data.stages) showStages();
setUpOps();

// A shared address opens at what it is about. After a reload the browser finds the reader's place, unless that is the peak.
if (pickedPeak() || performance.getEntriesByType("navigation")[0]?.type === "navigate") {
  const isPicked = (key) => view[key] !== DEFAULTS[key];
  if (OPS_VIEW.some(isPicked)) goToOps();
  else if (["rank", "tensor"].some(isPicked)) byId("mesh").scrollIntoView();
}
