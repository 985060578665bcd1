//go:build linux

package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// A variant is another way to run a case on the same input, for tuning.
type variant struct {
	text, binary string
	env, flags   []string
}

// parseVariant reads "[NAME=VALUE...] [BINARY] [FLAG...]".
func parseVariant(text string) (v variant, err error) {
	v.text = text
	for words := strings.Fields(text); len(words) > 0 && err == nil; words = words[1:] {
		switch word := words[0]; {
		case strings.HasPrefix(word, "-"):
			v.flags = words
			return v, nil
		case strings.Contains(word, "="):
			v.env = append(v.env, word)
		default:
			v.binary, err = filepath.Abs(word)
		}
	}
	return v, err
}

// apply changes a command. Its standard error is shown, since a variant may be there to trace.
func (v variant) apply(cmd *exec.Cmd) *exec.Cmd {
	if v.binary != "" {
		cmd.Path = v.binary
	}
	cmd.Env, cmd.Args, cmd.Stderr = append(cmd.Environ(), v.env...), append(cmd.Args, v.flags...), os.Stderr
	return cmd
}
