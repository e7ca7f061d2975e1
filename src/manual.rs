//! The manual. Start at [`adopting`].

/// Makes a module of each page, so that rustdoc shows it and runs its code.
macro_rules! pages {
    ($($module:ident: $file:literal,)*) => {$(
        #[cfg_attr(
            any(
                not(doctest),
                all(
                    unix,
                    feature = "axum",
                    feature = "restart",
                    feature = "retry",
                    feature = "tls",
                    feature = "tokio-util",
                    feature = "tonic",
                    feature = "worker"
                )
            ),
            doc = include_str!($file)
        )]
        ///
        #[doc = concat!("<script>", include_str!("../docs/links.js"), "</script>")]
        pub mod $module {}
    )*};
}

pages! {
    readme: "../README.md",
    adopting: "../docs/adopting.md",
    stop: "../docs/stop.md",
    servers: "../docs/servers.md",
    services: "../docs/services.md",
    stock: "../docs/stock.md",
    workers: "../docs/workers.md",
    platforms: "../docs/platforms.md",
    one_host: "../docs/one-host.md",
    testing: "../docs/testing.md",
    guarantees: "../docs/guarantees.md",
    alternatives: "../docs/alternatives.md",
    performance: "../docs/performance.md",
}
