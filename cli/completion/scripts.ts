/** Each script only asks `muster __complete`, so it never falls behind the commands. */
export const scripts = {
  bash: `_muster() {
  local word description
  COMPREPLY=()
  while IFS=$'\\t' read -r word description; do
    COMPREPLY+=("$word")
  done < <(muster __complete -- "\${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null)
}
complete -o default -F _muster muster`,

  zsh: `_muster() {
  local -a candidates
  candidates=(\${(f)"$(muster __complete -- "\${(@)words[2,CURRENT]}" 2>/dev/null)"})
  candidates=(\${\${candidates%$'\\t'}/$'\\t'/:})
  if (( $#candidates )); then _describe muster candidates; else _files; fi
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit }
compdef _muster muster`,

  fish: `function __muster_complete
  set -l partial (commandline -ct)
  set -l candidates (muster __complete -- (commandline -opc)[2..] "$partial" 2>/dev/null)
  if set -q candidates[1]
    printf '%s\\n' $candidates
  else
    __fish_complete_path "$partial"
  end
end
complete -c muster -f -a '(__muster_complete)'`,
};

export type Shell = keyof typeof scripts;
