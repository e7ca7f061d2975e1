//! What the README's program costs to build, beside the same program on stock axum.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use crate::support::output_of;

const STOCK: &str = r#"
#[tokio::main]
async fn main() -> std::io::Result<()> {
    tracing_subscriber::fmt().init();
    let app = axum::Router::new().route("/", axum::routing::get("hello"));
    let listener = tokio::net::TcpListener::bind("0.0.0.0:8080").await?;
    axum::serve(listener, app).with_graceful_shutdown(async { _ = tokio::signal::ctrl_c().await }).await
}
"#;

/// The README's first block in this language.
fn block(language: &str) -> &'static str {
    let (_, rest) = include_str!("../../README.md").split_once(&format!("```{language}")).unwrap();
    rest.split_once('\n').unwrap().1.split_once("```").unwrap().0
}

pub fn compare(folder: &Path) {
    let ours = block("toml").replace("../tower-drain", env!("CARGO_MANIFEST_DIR"));
    let stock: String =
        ours.split_inclusive('\n').filter(|line| !line.starts_with("tower-drain")).collect();
    let with_http2 =
        stock.replace("axum = \"0.8\"", "axum = { version = \"0.8\", features = [\"http2\"] }");
    println!("\n| program | crates | seconds to build | stripped KB |\n|---|--:|--:|--:|");
    for (name, dependencies, source) in [
        ("axum", &stock, STOCK),
        ("axum-with-http2", &with_http2, STOCK),
        ("readme", &ours, block("rust")),
    ] {
        let project = folder.join(name);
        std::fs::create_dir_all(project.join("src")).unwrap();
        let package =
            "[package]\nname = \"app\"\nedition = \"2024\"\n[profile.release]\nstrip = true\n";
        std::fs::write(project.join("Cargo.toml"), format!("{package}{dependencies}")).unwrap();
        std::fs::write(project.join("src/main.rs"), source).unwrap();
        let cargo = |arguments: &[&str]| {
            output_of(Command::new(env!("CARGO")).args(arguments).current_dir(&project))
        };
        let tree = cargo(&["tree", "--edges", "normal,build", "--prefix", "none"]);
        let crates: BTreeSet<_> =
            tree.lines().skip(1).filter_map(|line| line.split(' ').next()).collect();
        let start = Instant::now();
        cargo(&["build", "--release", "--target-dir", "target"]);
        let seconds = start.elapsed().as_secs();
        let size = std::fs::metadata(project.join("target/release/app")).unwrap().len() / 1000;
        println!("| {name} | {} | {seconds} | {size} |", crates.len());
    }
}
