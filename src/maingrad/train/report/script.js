const tip = document.getElementById("tip"), boxes = document.querySelectorAll("input");
boxes.forEach((box, run) => box.addEventListener("change", () => {
  for (const part of document.querySelectorAll(`[data-run="${run}"]`))
    part.classList.toggle("hidden", !box.checked);
}));
for (const svg of document.querySelectorAll("svg")) {
  const lines = JSON.parse(svg.dataset.lines);
  svg.addEventListener("pointerleave", () => tip.classList.add("hidden"));
  svg.addEventListener("pointermove", (event) => {
    const x = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse()).x;
    tip.replaceChildren(...lines.filter((line) => boxes[line.run].checked).map((line) => {
      const [, step, value] = line.points.reduce((a, b) => Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a);
      const row = document.createElement("div");
      row.className = boxes[line.run].parentNode.className;
      row.textContent = `${line.label}, step ${step}: ${value}`;
      return row;
    }));
    tip.classList.remove("hidden");
    tip.style.left = Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)) + "px";
    tip.style.top = event.clientY + 14 + "px";
  });
}
