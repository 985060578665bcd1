// Package rules owns the layouts that users describe in YAML, and the two that are built in.
//
// A rule file maps patterns of tensor names to the operators of package shard. Writing applies the
// rules to the names and shapes of a state dict. Reading first works those names and shapes out from
// the stored tensors, then applies the rules in the same way and binds the result, so the two
// directions cannot drift apart. docs/rules.md describes the language.
package rules

import (
	"embed"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/layouts"
)

//go:embed builtin/*.yaml
var builtins embed.FS

// Layout is a parsed rule file.
type Layout struct {
	name string
	text []byte

	axes     []axis // the grid, outermost first
	file     fileTemplate
	under    string         // the key under which a torch file holds the state dict, if any
	defaults map[string]int // of every parameter; 0 if it has none
	rules    []*rule
	fallback *rule // takes the tensors that no rule matches; may be nil
	modules  []module
	rulesAt  position
}

// Builtins returns the names of the built-in rule files.
func Builtins() []string {
	entries, _ := fs.ReadDir(builtins, "builtin") // embedded, so it cannot fail
	names := make([]string, len(entries))
	for i, entry := range entries {
		names[i] = strings.TrimSuffix(entry.Name(), ".yaml")
	}
	return names
}

// Load returns a built-in rule file, named in any letter case, or reads one that ends in .yaml or .yml.
func Load(nameOrPath string) (*Layout, error) {
	name := strings.ToLower(nameOrPath)
	if text, err := builtins.ReadFile("builtin/" + name + ".yaml"); err == nil {
		return Parse(name, text)
	}
	if ext := filepath.Ext(name); ext != ".yaml" && ext != ".yml" {
		return nil, fmt.Errorf("unknown rule file %q; valid: %s, or a path ending in .yaml", nameOrPath, strings.Join(Builtins(), " "))
	}
	text, err := store.ReadFile(nameOrPath, maxText+1)
	if err != nil {
		return nil, err
	}
	return Parse(nameOrPath, text)
}

// Name returns the built-in name or the path.
func (l *Layout) Name() string { return l.name }

// Text returns the rule file, in UTF-8.
func (l *Layout) Text() []byte { return slices.Clone(l.text) }

// Traits implements layouts.Layout.
func (l *Layout) Traits() layouts.Traits { return layouts.Traits{Plain: true} }

// Detect reports whether dir has a file that is named as the rules name theirs.
func (l *Layout) Detect(dir layouts.Dir) bool {
	found, err := l.file.find(dir)
	return err == nil && len(found) > 0
}
