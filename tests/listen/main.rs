//! How a server listens: addresses, certificates, limits and the closing of its port.
