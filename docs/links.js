// The pages link to each other as files. In rustdoc each is a module, and the other files are among
// the package's source, which docs.rs shows.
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
    link.href = page ? `../${page}/index.html${hash}` : `/crate/tower-drain/latest/source/${file}`;
  }
}
