// Draws each element of class "chart" from its data attribute, one to a task so that the page stays usable.
const { color } = getComputedStyle(document.body);
const axis = { gridcolor: "rgba(128, 128, 128, 0.18)", zeroline: false, automargin: true, fixedrange: true };

function draw(element) {
  const { data, layout } = JSON.parse(element.dataset.chart);
  const zooms = data.some((trace) => trace.x.length > 60);
  const look = {
    margin: { l: 36, r: 30, t: 8, b: 22 },
    font: { color, family: "system-ui, sans-serif", size: 11 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    showlegend: false,
    barmode: "overlay",
    hovermode: "closest",
    xaxis: { ...axis, fixedrange: !zooms, ...layout.xaxis },
    yaxis: { ...axis, ticklabelstandoff: 4, ...layout.yaxis },
  };
  return Plotly.newPlot(element, data, { ...layout, ...look }, { displayModeBar: false, responsive: true });
}

(async () => {
  for (const element of document.querySelectorAll(".chart")) {
    await draw(element);
    await new Promise((resolve) => setTimeout(resolve));
  }
  document.body.classList.add("drawn");
})();
