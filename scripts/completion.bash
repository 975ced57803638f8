# shellcheck shell=bash
# Bash completion for ntx and its daemons. Commands, options and the kinds of their values are read
# from --help, so they are always those of the program at hand.

# Fills `values`: for each option in the help on standard input, what the help calls its value.
_ntx_read_options() {
    local line name pattern='^  (-[^ ,]+(, -[^ ,]+)*)( ([^ ]+))?(  |$)'
    values=()
    while IFS= read -r line; do
        [[ $line =~ $pattern ]] || continue
        for name in ${BASH_REMATCH[1]//,/}; do values[$name]=${BASH_REMATCH[4]}; done
    done
}

# Adds those of the arguments that begin with the current word, and expands nothing in them.
_ntx_offer() {
    local word
    for word; do [[ $word != "$cur"* ]] || COMPREPLY+=("$word"); done
}

_ntx_offer_named_models() {
    local names
    mapfile -t names < <("$program" list 2>/dev/null | grep -oE '(hf|ollama):[[:alnum:]_.:/-]+$')
    _ntx_offer "${names[@]}"
    __ltrim_colon_completions "$cur"
}

_ntx_offer_drives() {
    local addresses
    mapfile -t addresses < <(grep -slx 0x010802 "${NTX_SYSROOT-}"/sys/bus/pci/devices/*/class |
        sed 's|.*/\(.*\)/class|\1|')
    _ntx_offer "${addresses[@]}"
    __ltrim_colon_completions "$cur"
}

_ntx_offer_values() {
    local choices
    case $1 in
    MODEL)
        [[ -z $cur ]] || _filedir
        ((${#COMPREPLY[@]})) || _ntx_offer_named_models
        ((${#COMPREPLY[@]})) || _filedir
        ;;
    FILE | PATH) _filedir ;;
    DIR) _filedir -d ;;
    BDF) _ntx_offer_drives ;;
    NAME)
        [[ $prev != --user && $prev != --group ]] ||
            mapfile -t COMPREPLY < <(compgen -A "${prev#--}" -- "$cur")
        ;;
    *'|'*)
        IFS='|' read -ra choices <<<"${1%|*..*}" # a range such as 0..1 is no word to offer
        _ntx_offer "${choices[@]}"
        ;;
    esac
}

# Sets `command` if a word before the current one names one of `commands`.
_ntx_find_command() {
    local i
    for ((i = 1; i < cword; i++)); do
        if [[ ${words[i]} == -* ]]; then
            [[ -z ${values[${words[i]}]-} ]] || ((++i))
        elif [[ " ${commands[*]} " == *" ${words[i]} "* ]]; then
            command=${words[i]}
            return
        fi
    done
}

_ntx() {
    # shellcheck disable=SC2034 # _init_completion sets `split`
    local cur prev words cword split
    _init_completion -s -n : || return
    local program=${words[0]/#\~\//$HOME/} help commands command=
    local -A values
    help=$("$program" --help 2>/dev/null) || return
    _ntx_read_options <<<"$help"

    mapfile -t commands < <(sed -n '/^Commands:/,/^$/s/^  \([a-z][a-z-]*\).*/\1/p' <<<"$help")
    if ((${#commands[@]})); then
        _ntx_read_options < <("$program" run --help 2>/dev/null)
        _ntx_find_command
        [[ -z $command ]] || _ntx_read_options < <("$program" "$command" --help 2>/dev/null)
    fi

    if [[ $prev == -* && ${values[$prev]-} ]]; then
        _ntx_offer_values "${values[$prev]}"
    elif [[ $cur != -* && $program == *ioserver ]]; then
        _filedir
    elif [[ $cur != -* && -z $command ]] && ((${#commands[@]})); then
        _ntx_offer "${commands[@]}"
    elif [[ $cur != -* && ${values[-m]-} ]]; then
        _ntx_offer_values MODEL
    else
        _ntx_offer "${!values[@]}"
    fi
}

complete -F _ntx ntx ntx-frontend ntx-gpuworker ntx-ioserver
