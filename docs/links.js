// The pages link to each other as files. In rustdoc each is a module, and the other files are among
// some package's source, which docs.rs shows.
{
  const pages = /^(?:docs\/)?(readme|adopting|stop|servers|services|stock|workers|platforms|one-host|testing|guarantees|alternatives|performance)\.md$/i;
  const folder = location.pathname.includes("/readme/") ? "" : "docs/";
  for (const image of document.querySelectorAll(".docblock img")) {
    const link = Object.assign(document.createElement("a"), { textContent: image.alt });
    link.setAttribute("href", image.getAttribute("src"));
    image.replaceWith(link);
  }
  for (const link of document.querySelectorAll(".docblock a:not([href^='#']):not([href*='://'])")) {
    const [path, hash = ""] = link.getAttribute("href").split(/(?=#)/);
    const file = new URL(folder + path, "file:///").pathname.slice(1);
    const page = file.match(pages)?.[1].toLowerCase().replace("-", "_");
    const [, member, rest] = file.match(/^(?:(check|queues)\/)?(.*)/);
    if (page) link.href = `../${page}/index.html${hash}`;
    else if (file === "docs/queues.md") link.href = `/tower-drain-queues/latest/tower_drain_queues/manual/index.html${hash}`;
    else link.href = `/crate/tower-drain${member ? `-${member}` : ""}/latest/source/${rest}`;
  }
}
