"""A loopback TCP relay to a test's own server: a link with delay, which breaks when told to."""

import asyncio
import threading
import time


class Relay:
    def __init__(self, port, round_trip_s=0.0):
        self.target, self.delay_s = port, round_trip_s / 2
        self.cuts = []  # each is asked about every chunk, in turn, and breaks the link once when it says yes
        self.sent = self.received = 0  # bytes of the present connection
        self.all_sent = 0  # and of every connection
        self.silent = False  # swallows everything, as a dead link does
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.port = self._server.sockets[0].getsockname()[1]
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self):
        self._server.close()
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for each in others:
            each.cancel()
        await asyncio.gather(*others, return_exceptions=True)

    async def _serve(self, client_in, client_out):
        self.sent = self.received = 0
        ends, tasks = [client_out], []
        try:
            await asyncio.sleep(2 * self.delay_s)  # TCP's own handshake
            server_in, server_out = await asyncio.open_connection("127.0.0.1", self.target)
            ends.append(server_out)
            tasks = [
                asyncio.create_task(self._carry(client_in, server_out, "sent")),
                asyncio.create_task(self._carry(server_in, client_out, "received")),
            ]
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        except (OSError, asyncio.CancelledError):
            pass
        finally:
            for each in tasks:
                each.cancel()
            for end in ends:
                end.close()

    async def _carry(self, reader, writer, counter):
        under_way = asyncio.Queue()
        delivery = asyncio.create_task(self._deliver(under_way, writer))
        try:
            while chunk := await reader.read(1 << 16):
                setattr(self, counter, getattr(self, counter) + len(chunk))
                self.all_sent += len(chunk) * (counter == "sent")
                if self.cuts and self.cuts[0]():
                    self.cuts.pop(0)
                    return
                if not self.silent:
                    under_way.put_nowait((time.monotonic() + self.delay_s, chunk))
            under_way.put_nowait(None)
            await delivery
        except OSError:
            pass
        finally:
            delivery.cancel()

    async def _deliver(self, under_way, writer):
        while item := await under_way.get():
            await asyncio.sleep(item[0] - time.monotonic())
            if writer.is_closing():
                return
            writer.write(item[1])
