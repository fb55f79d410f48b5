// What `fedbus stats` last found: each column of the fleet's data.

function showStatistics(found) {
  if (!found) return fill(find("#statistics"), quiet("No statistics are known. Ask for them with `fedbus stats`."));
  const { rows, devices, secure, time, columns, troubles } = found;
  const number = (value, format = short) => (typeof value === "number" ? format(value) : "–");
  const asValue = ({ ticks }) => (ticks ? (time) => date(time / ticks) : short);
  const lines = columns.map((column) => [
    column.name,
    column.histogram ? histogram(column.histogram) : "",
    column.holds,
    number(column.count, whole),
    number(column.missing, whole),
    number(column.mean, asValue(column)),
    number(column.std, column.ticks ? (std) => duration(std / column.ticks) : short),
    ...["0.01", "0.5", "0.99"].map((share) => number(column.quantiles[share], asValue(column))),
  ]);
  const heads = ["Column", "Histogram", "Holds", "Count", "Missing", "Mean", "Std", "1%", "Median", "99%"];
  const about = [`${count(rows, "row")} on ${count(devices, "device")}`, secrecy(secure), time && date(time)].filter(Boolean).join(" · ");
  fill(
    find("#statistics"),
    card("columns", "Columns", about, scroll(table(heads, lines, "There is none.")), ...troubles.map(quiet)),
    element("div", "row", ...columns.filter(({ values }) => values).map(valuesCard)),
  );
}

function histogram({ counts }) {
  const most = Math.max(...counts) || 1;
  const node = element("span", "histogram", ...counts.map((number) => styled(element("i"), { height: `${(100 * number) / most}%` })));
  return Object.assign(node, { role: "img", ariaLabel: counts.map(whole).join(", ") });
}

function valuesCard({ name, values, withheld }) {
  const total = sum(Object.values(values)) + withheld || 1;
  const rows = Object.entries(values).map(([value, rows]) => [value, whole(rows), percent(rows / total)]);
  return card("values", `Values of ${name}`, withheld && `${count(withheld, "row")} withheld`, scroll(table(["Value", "Rows", "Share"], rows, "None is common enough to be shown.")));
}
