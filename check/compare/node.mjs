// Node's `server.close`, after DELAY seconds.
import { createServer } from "node:http";

const server = createServer((request, response) => {
  if (request.url === "/") {
    response.end("ok");
  } else if (request.url === "/slow") {
    setTimeout(() => response.end("ok"), 6000);
  } else if (request.url === "/events") {
    response.writeHead(200, { "Content-Type": "text/event-stream" });
    const ticks = setInterval(() => response.write("data: tick\n\n"), 500);
    response.on("close", () => clearInterval(ticks));
  } else {
    response.writeHead(404).end();
  }
});

process.on("SIGTERM", () => setTimeout(() => server.close(), Number(process.env.DELAY) * 1000));
server.listen(Number(process.env.PORT), "127.0.0.1");
