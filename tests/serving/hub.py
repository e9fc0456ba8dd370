"""A stand-in for the Hugging Face Hub: what its client needs to push a folder and to fetch it again."""

import json
from base64 import b64decode
from hashlib import sha1

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

TOKEN = "hf_stand_in"


def stand_in_hub(repositories):
    """`repositories` maps each name to a dict with `private` and `files`."""
    app = FastAPI()

    def commit_of(name):
        return sha1(repr(repositories[name]["files"]).encode()).hexdigest()

    @app.middleware("http")
    async def authorise(request, call_next):
        if request.headers.get("authorization") != f"Bearer {TOKEN}":
            return JSONResponse({"error": "Invalid credentials"}, 401)
        return await call_next(request)

    @app.exception_handler(KeyError)
    async def not_found(*_):
        return JSONResponse({"error": "Not found"}, 404, {"X-Error-Code": "RepoNotFound"})

    @app.post("/api/repos/create")
    async def create(request: Request):
        body = await request.json()
        name = f"{body['organization']}/{body['name']}"
        private = body.get("private") or body.get("visibility") == "private"
        status = 409 if name in repositories else 200
        repositories.setdefault(name, {"private": private, "files": {".gitattributes": b""}})
        return JSONResponse({"url": f"{request.base_url}{name}"}, status)

    @app.post("/api/validate-yaml")
    async def validate():
        return {}

    @app.post("/api/models/{owner}/{model}/preupload/main")
    async def preupload(request: Request):
        files = (await request.json())["files"]
        return {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}

    @app.post("/api/models/{owner}/{model}/commit/main")
    async def commit(owner: str, model: str, request: Request):
        name = f"{owner}/{model}"
        for line in map(json.loads, (await request.body()).splitlines()):
            if line["key"] == "file":
                repositories[name]["files"][line["value"]["path"]] = b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repositories[name]["files"][line["value"]["path"]]
        return {
            "commitUrl": f"{request.base_url}{name}/commit/{commit_of(name)}",
            "commitOid": commit_of(name),
        }

    @app.get("/api/models/{owner}/{model}/revision/{revision}")
    async def info(owner: str, model: str):
        return {"id": f"{owner}/{model}", "sha": commit_of(f"{owner}/{model}")}

    @app.get("/api/models/{owner}/{model}/tree/{revision}")
    async def tree(owner: str, model: str):
        return [
            {"type": "file", "path": path, "size": len(content), "oid": sha1(content).hexdigest()}
            for path, content in repositories[f"{owner}/{model}"]["files"].items()
        ]

    @app.api_route("/{owner}/{model}/resolve/{revision}/{path:path}", methods=["GET", "HEAD"])
    async def resolve(owner: str, model: str, path: str):
        name = f"{owner}/{model}"
        content = repositories[name]["files"][path]
        return Response(
            content, headers={"ETag": sha1(content).hexdigest(), "X-Repo-Commit": commit_of(name)}
        )

    return app
