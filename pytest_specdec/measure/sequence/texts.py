"""What the requests of a sequence are made of."""

from pytest_specdec.prompts.prompt import Prompt

# Any trained drafter guesses how these go on, so a fall in acceptance is plain.
PHRASES = [
    phrase * 8 + phrase.partition(",")[0]
    for phrase in ("red fox, blue owl, green frog, ", "north wind, south road, east gate, ")
]
# For the timed part of a health run, which only shows that the servers work.
PROMPTS = [Prompt(id=f"phrase-{n}", messages=(("user", own),)) for n, own in enumerate(PHRASES, 1)]
PROSE = (
    "The ferry left at dawn, and the harbour was quiet until the market opened. A baker carried "
    "two trays of rolls across the square, while the postman counted the letters in his bag. By "
    "nine the wind had turned, so the fishermen mended their nets and talked about the price of "
    "diesel. In the school above the town, a class was learning why the tide comes twice a day. "
    "Their teacher drew the moon on the board, then the earth, and then a ring of water. Nobody "
    "noticed the storm that was building in the west, except an old woman who took in her washing. "
)
TOOL_CALL = {
    "messages": [{"role": "user", "content": "Read the file notes.txt."}],
    "tools": [
        {
            "type": "function",
            "function": {
                "name": "read_file",
                "description": "Gives the text of a file.",
                "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
            },
        }
    ],
    "temperature": 0,
}
_GREY_SQUARE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAEAAAABACAAAAACPAi4CAAAAKUlEQVR42u3MQREAAAwCIKMb3RD77SAA6VEEAoFA"
    "IBAIBAKBQCAQfA8G320AeXC6efoAAAAASUVORK5CYII="
)
_PARTS = [
    {"type": "image_url", "image_url": {"url": _GREY_SQUARE}},
    {"type": "text", "text": "What is this?"},
]
IMAGE = {"messages": [{"role": "user", "content": _PARTS}], "temperature": 0}
