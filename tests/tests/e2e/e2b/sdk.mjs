// E2B's JavaScript SDKs, through each feature.

import { Sandbox as Interpreter } from '@e2b/code-interpreter'
import { ALL_TRAFFIC, Sandbox, Secret, Template, Volume, waitForFile } from 'e2b'
import assert from 'node:assert/strict'
import { mkdirSync, writeFileSync } from 'node:fs'
import { test } from 'node:test'
import { setTimeout as sleep } from 'node:timers/promises'

const patient = { timeoutMs: 1_200_000, requestTimeoutMs: 900_000 }

async function create(t, options = {}, template = 'base', kind = Sandbox) {
  const sandbox = await kind.create(template, { ...patient, ...options })
  t.after(() => sandbox.kill())
  return sandbox
}

const sh = async (sandbox, script) => (await sandbox.commands.run(script, { timeoutMs: 300_000 })).stdout.trim()

// The deadline only turns a hang into a failure.
async function until(holds) {
  for (const deadline = Date.now() + 300_000; !(await holds()); await sleep(200)) assert(Date.now() < deadline)
}

test('lifecycle, listing and metrics', async (t) => {
  const metadata = { 'j s': 'a&b=c %20' }
  const sandbox = await create(t, { metadata, lifecycle: { onTimeout: 'pause', autoResume: true } })
  const other = await create(t, { metadata })
  const pages = Sandbox.list({ query: { metadata }, limit: 1 })
  const listed = [...(await pages.nextItems()), ...(await pages.nextItems())]
  assert.deepEqual([listed.map((it) => it.sandboxId), pages.hasNext], [[other.sandboxId, sandbox.sandboxId], false])
  assert((await sandbox.getMetrics())[0].memTotal > 0)

  await sandbox.setTimeout(1000)
  await until(async () => (await sandbox.getInfo()).state === 'paused')
  assert.equal(await sh(sandbox, 'echo awake'), 'awake')
  assert.deepEqual([await other.pause(), await other.pause(), await other.isRunning()], [true, false, false])
  assert(await (await Sandbox.connect(other.sandboxId)).isRunning())
})

test('snapshots and forks', async (t) => {
  const sandbox = await create(t)
  await sandbox.files.write('/dev/shm/state', 'first')
  const { snapshotId } = await sandbox.createSnapshot()
  await sandbox.files.write('/dev/shm/state', 'second')
  const [fork] = await sandbox.fork({ timeoutMs: 600_000 })
  t.after(() => fork.kill())
  const restored = await create(t, {}, snapshotId)
  assert.deepEqual(await Promise.all([restored, fork].map((it) => it.files.read('/dev/shm/state'))), ['first', 'second'])
  assert(await Sandbox.deleteSnapshot(snapshotId))
})

for (const [way, options] of [['the URL overrides', {}], ['the domain', { domain: process.env.E2B_DOMAIN }]]) {
  test(`commands, terminals, files and watches by ${way}`, async (t) => {
    const saved = { ...process.env }
    t.after(() => Object.assign(process.env, saved))
    if (options.domain) for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) delete process.env[name]
    const sandbox = await create(t, options)

    await assert.rejects(sh(sandbox, 'echo é >&2; exit 3'), { exitCode: 3, stderr: 'é\n' })
    const cat = await sandbox.commands.run('cat', { background: true, stdin: true, timeoutMs: 0 })
    await sandbox.commands.sendStdin(cat.pid, 'typed')
    await sandbox.commands.closeStdin(cat.pid)
    assert.equal((await cat.wait()).stdout, 'typed')

    let screen = ''
    const terminal = await sandbox.pty.create({ cols: 97, rows: 31, timeoutMs: 0, onData: (data) => (screen += Buffer.from(data)) })
    await sandbox.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
    await terminal.wait()
    assert.match(screen, /31 97/)

    const events = []
    const watcher = await sandbox.files.watchDir('/tmp', (event) => events.push(event.name), { timeoutMs: 0 })
    await sandbox.files.write([{ path: '/tmp/a é', data: 'one' }, { path: '/tmp/d/empty', data: '' }])
    await until(() => events.includes('a é'))
    await watcher.stop()
    assert.deepEqual((await sandbox.files.list('/tmp', { depth: 2 })).map((it) => it.name), ['a é', 'd', 'empty'])
    assert.equal(await sandbox.files.read('/tmp/d/empty'), '')
    const url = await sandbox.downloadUrl('/tmp/a é')
    assert.equal(url.startsWith('https://49983-'), Boolean(options.domain))
    const reply = await fetch(url)
    assert.equal(await reply.text(), 'one')
    const headers = ['content-disposition', 'x-content-type-options', 'content-security-policy']
    assert.deepEqual(headers.map((name) => reply.headers.get(name).split(';')[0]), ['attachment', 'nosniff', 'sandbox'])
  })
}

test('secrets, header rules and refusals', async (t) => {
  const secret = await Secret.create('of-js', process.env.TOKEN)
  const rules = { 'api.test': [{ transform: { headers: { 'X-Api-Key': Secret.fill(secret.name) } } }] }
  const sandbox = await create(t, { network: { denyOut: [ALL_TRAFFIC], allowOut: ['api.test'], rules } })
  assert.equal(await sh(sandbox, 'curl -s https://api.test/private'), 'hello')
  const outside = `curl -s http://${process.env.PUBLIC_ADDRESS}`
  assert.match(await sh(sandbox, outside), /host_not_granted/)
  await sandbox.updateNetwork({})
  assert.equal(await sh(sandbox, outside), 'hello')
  await assert.rejects(Volume.create('any'), /does not support E2B's volume API/)
})

test('a template with files and tags', async (t) => {
  mkdirSync('context/app', { recursive: true })
  writeFileSync('context/app/main.txt', 'copied')
  const template = Template({ fileContextPath: 'context' })
    .fromTemplate('base')
    .copy('app', '/opt/app')
    .setStartCmd('cp /opt/app/main.txt /tmp/up', waitForFile('/tmp/up'))
  await Template.build(template, 'of-js:v1', { cpuCount: 1, memoryMB: 512 })
  await Template.assignTags('of-js:v1', ['default'])
  assert.equal(await (await create(t, {}, 'of-js')).files.read('/tmp/up'), 'copied')
})

test('the code interpreter', async (t) => {
  const sandbox = await create(t, {}, 'code-interpreter-v1', Interpreter)
  await sandbox.runCode('n = 6')
  assert.equal((await sandbox.runCode('n * 7')).text, '42')
  assert.equal((await sandbox.runCode('m')).error.name, 'NameError')
})
