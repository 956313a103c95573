// Blocks a Node.js process's connections to anything but loopback, and notes each attempt in a file.
// It follows the policy of playhead_network_guard.py. Every HTTP client of Node's, fetch too, ends in Socket.connect.
"use strict";

const childProcess = require("node:child_process");
const dgram = require("node:dgram");
const fs = require("node:fs");
const net = require("node:net");
const path = require("node:path");

const policy = JSON.parse(process.env.PLAYHEAD_OFFLINE || "null");

const loopback = new net.BlockList();
loopback.addSubnet("127.0.0.0", 8);
loopback.addAddress("0.0.0.0");
loopback.addSubnet("::", 127, "ipv6");

function isLoopback(host) {
  if (host === "localhost" || host.endsWith(".localhost")) return true;
  return net.isIP(host) !== 0 && loopback.check(host, net.isIPv6(host) ? "ipv6" : "ipv4");
}

function fits(host, pattern) {
  if (isLoopback(host) && isLoopback(pattern)) return true;
  return new RegExp(`^${pattern.replaceAll(".", "\\.").replaceAll("*", ".*")}$`).test(host);
}

// Returns the error for a connection that is blocked, and null for one that is allowed.
function check(givenHost, givenPort) {
  const host = String(givenHost || "localhost").toLowerCase().replace(/^\[|\]$|\.$/g, "");
  const port = Number(givenPort);
  if (policy.allowed.some(([pattern, itsPort]) => fits(host, pattern) && (itsPort ?? port) === port)) return null;
  if (isLoopback(host) && !policy.closed_ports.includes(port)) return null;
  const place = host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
  try {
    fs.appendFileSync(policy.log, `${place}\n`);
  } catch {
    // The replay has ended, and its file is gone.
  }
  return Object.assign(new Error(`playhead: this offline replay blocks ${place}`), { code: "ECONNREFUSED" });
}

function guardSockets() {
  const connect = net.Socket.prototype.connect;
  net.Socket.prototype.connect = function (...args) {
    const first = Array.isArray(args[0]) ? args[0][0] : args[0];
    const options = typeof first === "object" ? first : { port: first, host: typeof args[1] === "string" && args[1] };
    const isLocalSocket = options?.path || Number.isNaN(Number(options?.port));
    const error = isLocalSocket ? null : check(options.host, options.port);
    if (!error) return connect.apply(this, args);
    this.connecting = true;
    setImmediate(() => this.destroy(error));
    return this;
  };
}

function guardDatagrams() {
  const { connect, send } = dgram.Socket.prototype;
  dgram.Socket.prototype.connect = function (port, host, ...rest) {
    const error = check(typeof host === "string" && host, port);
    if (error) throw error;
    return connect.call(this, port, host, ...rest);
  };
  dgram.Socket.prototype.send = function (message, ...rest) {
    const at = rest.findIndex((one, place) => place > 0 && typeof one === "string");
    const error = at < 0 ? null : check(rest[at], rest[at - 1]);
    if (error) throw error;
    return send.call(this, message, ...rest);
  };
}

const INHERITED = /^(PLAYHEAD_(OFFLINE|PRELOAD)|JAVA_TOOL_OPTIONS|(HTTPS?|ALL|NO)_PROXY)$/i;

function withGuards(env) {
  const inherited = Object.entries(process.env).filter(([name]) => INHERITED.test(name));
  const result = { ...Object.fromEntries(inherited), ...env };
  const prepend = (name, preload, separator) => {
    if (!String(result[name]).includes(preload)) result[name] = [preload, result[name]].filter(Boolean).join(separator);
  };
  prepend("PYTHONPATH", __dirname, path.delimiter);
  prepend("NODE_OPTIONS", `--require ${JSON.stringify(__filename)}`, " ");
  return result;
}

// A child that is given an environment of its own, as an MCP server is, gets the guards too.
function guardChildren() {
  const guarded = (argument) => (argument?.env ? { ...argument, env: withGuards(argument.env) } : argument);
  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    const run = childProcess[name];
    childProcess[name] = (...args) => run(...args.map(guarded));
  }
  const spawn = childProcess.ChildProcess.prototype.spawn; // every way to start a child without waiting ends here
  childProcess.ChildProcess.prototype.spawn = function (options) {
    const env = Object.fromEntries((options.envPairs ?? []).map((pair) => pair.split(/=(.*)/s, 2)));
    const envPairs = Object.entries(withGuards(env)).map(([name, value]) => `${name}=${value}`);
    return spawn.call(this, { ...options, envPairs });
  };
}

if (policy) {
  guardChildren();
  guardSockets();
  guardDatagrams();
}
