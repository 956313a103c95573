// Blocks a Node.js process's connections to anything but loopback, and notes each attempt in a file.
// It applies the same policy as playhead_network_guard.py, which documents the policy's fields.
"use strict";

const childProcess = require("node:child_process");
const dgram = require("node:dgram");
const fs = require("node:fs");
const net = require("node:net");
const path = require("node:path");
const { syncBuiltinESMExports } = require("node:module");

const INHERITED_VARIABLE = /^(PLAYHEAD_(OFFLINE|PRELOAD)|JAVA_TOOL_OPTIONS|(HTTPS?|ALL|NO)_PROXY)$/i;

const inheritedPolicy = JSON.parse(process.env.PLAYHEAD_OFFLINE || "null");
let policy = inheritedPolicy;
let isInstalled = false;

// Where each socket was connected to.
const destinations = new WeakMap();

const loopbackAddresses = new net.BlockList();
loopbackAddresses.addSubnet("127.0.0.0", 8);
loopbackAddresses.addAddress("0.0.0.0");
loopbackAddresses.addSubnet("::", 127, "ipv6");

if (policy) install();

// A test runner loads this file into a process that is running already, and has a policy for each test.
module.exports = {
  // Puts a policy in force, or with null goes back to the one that the process started with.
  enforce(newPolicy) {
    policy = newPolicy ?? inheritedPolicy;
  },

  // Starts to watch connections, so that one which is open before a policy comes into force is checked too.
  watchConnections() {
    install();
    guardWrites();
  },
};

function install() {
  if (isInstalled) return;
  isInstalled = true;
  guardChildren();
  guardSockets();
  guardDatagrams();
  syncBuiltinESMExports();
}

// Every HTTP client in Node.js, fetch included, ends up in Socket.connect.
function guardSockets() {
  const realConnect = net.Socket.prototype.connect;
  net.Socket.prototype.connect = function (...args) {
    const options = connectOptions(args);
    const isLocalSocket = options?.path || Number.isNaN(Number(options?.port));
    const error = isLocalSocket ? null : checkConnection(options.host, options.port);
    if (!isLocalSocket) destinations.set(this, { host: options.host, port: options.port });
    if (!error) return realConnect.apply(this, args);

    // Fail as a refused connection does: later, through the socket's "error" event.
    this.connecting = true;
    setImmediate(() => this.destroy(error));
    return this;
  };
}

function guardWrites() {
  for (const name of ["_write", "_writev"]) {
    const realWrite = net.Socket.prototype[name];
    net.Socket.prototype[name] = function (...args) {
      const destination = destinations.get(this);
      const error = destination && checkConnection(destination.host, destination.port);
      const callback = args.at(-1);
      return error ? callback(error) : realWrite.apply(this, args);
    };
  }
}

// Socket.connect takes (options), (port, host) or, from inside Node.js, ([options, callback]).
function connectOptions(args) {
  const first = Array.isArray(args[0]) ? args[0][0] : args[0];
  if (typeof first === "object") return first;
  return { port: first, host: stringOrNull(args[1]) };
}

function guardDatagrams() {
  const { connect: realConnect, send: realSend } = dgram.Socket.prototype;

  dgram.Socket.prototype.connect = function (port, host, ...rest) {
    throwIfBlocked(stringOrNull(host), port);
    return realConnect.call(this, port, host, ...rest);
  };

  // The arguments are (message, [offset, length], [port], [host], [callback]).
  dgram.Socket.prototype.send = function (message, ...rest) {
    const hostIndex = rest.findIndex((argument, index) => index > 0 && typeof argument === "string");
    if (hostIndex >= 0) throwIfBlocked(rest[hostIndex], rest[hostIndex - 1]);
    return realSend.call(this, message, ...rest);
  };
}

// Passes the guards on to a child that gets an environment of its own, as an MCP server does.
function guardChildren() {
  for (const name of ["spawnSync", "execSync", "execFileSync"]) {
    const realFunction = childProcess[name];
    childProcess[name] = (...args) => realFunction(...args.map(withGuardedEnv));
  }

  // Every way to start a child without waiting for it ends up here.
  const realSpawn = childProcess.ChildProcess.prototype.spawn;
  childProcess.ChildProcess.prototype.spawn = function (options) {
    const env = Object.fromEntries((options.envPairs ?? []).map((pair) => pair.split(/=(.*)/s, 2)));
    const envPairs = Object.entries(withGuards(env)).map(([name, value]) => `${name}=${value}`);
    return realSpawn.call(this, { ...options, envPairs });
  };
}

function withGuardedEnv(argument) {
  if (!argument?.env) return argument;
  return { ...argument, env: withGuards(argument.env) };
}

// Returns the environment with the policy, the proxy settings and both preloads.
function withGuards(env) {
  if (!policy) return env;
  const inherited = Object.entries(process.env).filter(([name]) => INHERITED_VARIABLE.test(name));
  const result = { ...Object.fromEntries(inherited), ...env };
  prepend(result, "PYTHONPATH", __dirname, path.delimiter);
  prepend(result, "NODE_OPTIONS", `--require ${JSON.stringify(__filename)}`, " ");
  return result;
}

// Puts an entry at the start of a variable's list, unless the list has it already.
function prepend(env, name, entry, separator) {
  if (!env[name]) {
    env[name] = entry;
  } else if (!String(env[name]).includes(entry)) {
    env[name] = entry + separator + env[name];
  }
}

function throwIfBlocked(host, port) {
  const error = checkConnection(host, port);
  if (error) throw error;
}

// Returns null for a connection that is allowed. For any other, it notes the attempt and returns the error.
function checkConnection(rawHost, rawPort) {
  if (!policy) return null;
  const host = normalizeHost(rawHost);
  const port = Number(rawPort);
  if (isAllowed(host, port)) return null;

  const address = host.includes(":") ? `[${host}]:${port}` : `${host}:${port}`;
  try {
    fs.appendFileSync(policy.log, `${address}\n`);
  } catch {
    // The replay has ended, and its file is gone.
  }
  return Object.assign(new Error(`playhead: this offline replay blocks ${address}`), { code: "ECONNREFUSED" });
}

function isAllowed(host, port) {
  for (const [pattern, allowedPort] of policy.allowed) {
    const portFits = allowedPort === null || allowedPort === port;
    if (portFits && hostFits(host, pattern)) return true;
  }
  return isLoopback(host) && !policy.closed_ports.includes(port);
}

function hostFits(host, pattern) {
  if (isLoopback(host) && isLoopback(pattern)) return true;
  const expression = pattern.replaceAll(".", "\\.").replaceAll("*", ".*");
  return new RegExp(`^${expression}$`).test(host);
}

function isLoopback(host) {
  if (host === "localhost" || host.endsWith(".localhost")) return true;
  const version = net.isIP(host);
  return version !== 0 && loopbackAddresses.check(host, `ipv${version}`);
}

// Removes the brackets of an IPv6 address, and the final dot of a name.
function normalizeHost(host) {
  const name = String(host || "localhost").toLowerCase();
  return name.replace(/^\[|\]$|\.$/g, "");
}

function stringOrNull(value) {
  return typeof value === "string" ? value : null;
}
