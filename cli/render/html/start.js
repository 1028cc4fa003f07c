showSummary();
if (data.curves) showChart();
showSteps();
if (data.mesh) showMesh();
else byId("mesh").hidden = true;
if (data.stages) showStages();
setUpOps();
