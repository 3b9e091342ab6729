// Usage: node.js http|http2 PORT LOG. Logs the id of each request that it runs, and drains on SIGTERM.
const fs = require("fs");
const [protocol, port, log] = process.argv.slice(2);
const file = fs.openSync(log, "a");

function answer(request, response) {
  fs.writeSync(file, request.url.slice(1) + "\n");
  request.resume().on("end", () => setTimeout(() => response.end("ok"), 2));
}

const sessions = new Set();
let server;
if (protocol === "http") {
  server = require("http").createServer({ keepAliveTimeout: 1000 }, answer);
  server.maxRequestsPerSocket = 40;
} else {
  server = require("http2").createServer({ settings: { maxConcurrentStreams: 4 } }, answer);
  server.on("session", (session) => {
    sessions.add(session.on("close", () => sessions.delete(session)).on("error", () => {}));
    setTimeout(() => session.close(), 700).unref();
  });
}
server.listen(port, "127.0.0.1", () => console.log("ready"));
process.on("SIGTERM", () => {
  server.close(() => process.exit());
  sessions.forEach((session) => session.close());
});
