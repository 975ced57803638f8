#!/usr/bin/env bash
# installed.sh BINDIR LIBDIR DOCDIR [MODEL]: uses an installed ntx and its page from an empty
# folder, and builds libntx's example there. A model must have a chat template.
set -euo pipefail
bindir=$1 libdir=$2 docdir=$3
model=${4:+$(realpath -e "$4")}

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export NTX_RUN_DIR=$work/run

for program in ntx ntx-frontend ntx-gpuworker ntx-ioserver; do "$bindir/$program" --version; done

flags=$(PKG_CONFIG_LIBDIR=$libdir/pkgconfig pkg-config --cflags --libs ntx)
# shellcheck disable=SC2086 # both are lists of words
${CC:-cc} "$docdir/examples/example.c" $flags -Wl,-rpath,"$libdir" -o example
if [[ -z $model ]]; then
    echo "SKIPPED asking a model: give MODEL=FILE"
    exit 0
fi

question="What is the capital of France?"
by_program=$("$bindir/ntx" chat -q -m "$model" -p "$question" -n 256 --temp 0)
by_library=$(./example "$model" "$question")
printf 'ntx chat: %s\nexample:  %s\n' "$by_program" "$by_library"
[[ $by_program && $by_library == "$by_program" ]]

coproc server { exec "$bindir/ntx" serve -q -m "$model" --port 0 --json; }
server_pid=$!
trap 'kill "$server_pid" && wait "$server_pid"; rm -rf "$work"' EXIT
read -r announcement <&"${server[0]}"
[[ $announcement =~ 127\.0\.0\.1:([0-9]+) ]]
port=${BASH_REMATCH[1]}

# expect WORDS METHOD PATH [BODY]: asks as the page does, and checks the response.
expect() {
    local body=${4:-} response socket
    exec {socket}<>"/dev/tcp/127.0.0.1/$port"
    printf '%s\r\n' "$2 $3 HTTP/1.0" "Host: localhost:$port" "Origin: http://localhost:$port" \
        "Content-Length: ${#body}" "" >&"$socket"
    printf %s "$body" >&"$socket"
    response=$(cat <&"$socket")
    exec {socket}<&-
    echo "$2 $3: ${response%%$'\r'*}"
    [[ $response == "HTTP/1."?" 200 "*"$1"* ]]
}

expect web/main.js GET /
expect ./chat.js GET /web/main.js
expect "[DONE]" POST /v1/chat/completions \
    '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "stream": true}'
expect bottleneck GET /status
