// Draws each element of class "chart" from the traces in its data attribute.
const { color } = getComputedStyle(document.body);
const axis = { gridcolor: "rgba(128, 128, 128, 0.18)", zeroline: false, automargin: true };

for (const element of document.querySelectorAll(".chart")) {
  const layout = {
    margin: { l: 44, r: 8, t: 8, b: 36 },
    font: { color, family: "system-ui, sans-serif", size: 11 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    showlegend: false,
    hovermode: "x",
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, title: { text: "step", standoff: 4 } },
    yaxis: { ...axis, exponentformat: "SI", ticklabelstandoff: 4, hoverformat: ".4~g" },
  };
  Plotly.newPlot(element, JSON.parse(element.dataset.traces), layout, {
    displayModeBar: false,
    responsive: true,
  });
}
