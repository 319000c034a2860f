import asyncio

from luce_server.workers import Workers


def test_a_failure_after_the_reply_is_logged_and_costs_no_reply(caplog):
    async def serve():
        workers = Workers("test", afterwards=lambda: 1 / 0)
        result = await workers.result(lambda _: "reply")
        await workers.close()
        return result

    assert asyncio.run(serve()) == "reply" and "ZeroDivisionError" in caplog.text
