//! Brokers of several nodes.

use std::process::Command;

use super::{Kind, PASSWORD, Server, free_port};

impl Server {
    /// Three nodes of RabbitMQ that form a cluster, and last their name server.
    pub fn rabbitmq_cluster() -> [Self; 4] {
        let mut names = Self::new(Kind::RabbitMq);
        names.run_name_server();
        let [a, b, c] = ["a", "b", "c"].map(|name| {
            let mut node = Self::new(Kind::RabbitMq);
            (node.names, node.node) = (names.names, Some(format!("{name}@localhost")));
            node.launch(&["+S 1 -rabbit cluster_nodes {[a@localhost],disc}"])
        });
        [a, b, c, names]
    }

    /// Three nodes of NATS that form a cluster, though perhaps not yet.
    pub fn nats_cluster() -> [Self; 3] {
        let routes = [(); 3].map(|()| format!("nats://127.0.0.1:{}", free_port()));
        [0, 1, 2].map(|node| {
            let own = ["--name", &format!("node{node}"), "--cluster", &routes[node]];
            let peers = ["--cluster_name", "test", "--routes", &routes.join(",")];
            Self::start(Kind::Nats, &[own, peers].concat())
        })
    }

    /// A Sentinel that watches this Redis as `main`, and needs no other to agree.
    pub fn sentinel(&self) -> Self {
        let mut sentinel = Self::new(Kind::Redis);
        let settings = format!(
            "bind 127.0.0.1\nport {}\nsentinel monitor main 127.0.0.1 {} 1\n\
             sentinel auth-pass main {PASSWORD}\nsentinel down-after-milliseconds main 3000\n",
            sentinel.port, self.port
        );
        std::fs::write(sentinel.folder.path().join("settings"), settings).unwrap();
        sentinel.run(Command::new("redis-server").args(["./settings", "--sentinel"]));
        sentinel.when("+slave")
    }
}
