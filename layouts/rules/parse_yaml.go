package rules

import (
	"bytes"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/moeckpt/moeckpt/layouts/internal/yamlfile"
)

// Limits on a rule file. Aliases are followed but never expanded, and the schema has a fixed depth,
// so these bound the work that a file can ask for.
const (
	maxText     = 256 << 10
	maxList     = 64   // of any list but that of the rules or of the modules
	maxPatterns = 2048 // in the whole file
	maxName     = 256
	maxNumber   = 1 << 30
)

// position is a line of a rule file.
type position struct {
	file string
	line int
}

func (p position) String() string { return p.file + ":" + strconv.Itoa(p.line) }

func (p position) errorf(format string, args ...any) error {
	return fmt.Errorf("%v: %w", p, fmt.Errorf(format, args...))
}

// toUTF8 decodes a file as its byte-order mark says, and takes a web page's no-break spaces for spaces.
// Invalid bytes are replaced: in a comment they do no harm, and in a pattern they match nothing.
func toUTF8(text []byte) ([]byte, error) {
	text, _, err := transform.Bytes(transform.Chain(unicode.BOMOverride(transform.Nop), unicode.UTF8BOM.NewDecoder()), text)
	return bytes.ReplaceAll(text, []byte("\u00a0"), []byte(" ")), err
}

// document returns the root of a rule file.
func document(name string, text []byte) (*yaml.Node, error) {
	root, err := yamlfile.Root(text)
	if err != nil {
		if rest, hasLine := strings.CutPrefix(err.Error(), "line "); hasLine {
			return nil, fmt.Errorf("%s:%s", name, rest)
		}
		return nil, fmt.Errorf("%s: %w", name, err)
	} else if root == nil {
		return nil, fmt.Errorf("%s: the rule file is empty; `moeckpt rules %s` prints one to start from", name, Builtins()[0])
	}
	return root, nil
}

// walker reads YAML nodes. After its first error it returns zero values, so callers check err only
// at the end. A nil node is a key that was left out.
type walker struct {
	name string
	err  error
}

func (w *walker) at(n *yaml.Node) position { return position{w.name, n.Line} }

func (w *walker) failf(n *yaml.Node, format string, args ...any) {
	if w.err == nil {
		w.err = w.at(n).errorf(format, args...)
	}
}

func resolved(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func isNull(n *yaml.Node) bool { return resolved(n).ShortTag() == "!!null" }

// entries calls visit with each key and value of a mapping.
func (w *walker) entries(n *yaml.Node, what string, visit func(key string, keyNode, value *yaml.Node)) {
	if n == nil {
		return
	}
	if resolved(n).Kind != yaml.MappingNode {
		w.failf(n, "%s must be a mapping of keys to values", what)
	}
	seen := map[string]bool{}
	for pair := range slices.Chunk(resolved(n).Content, 2) {
		key := w.text(pair[0])
		if seen[key] {
			w.failf(pair[0], "the key %q appears twice in %s", key, what)
		}
		if w.err != nil {
			return
		}
		seen[key] = true
		visit(key, pair[0], pair[1])
	}
}

// fields returns the values of a mapping whose keys are among those listed.
func (w *walker) fields(n *yaml.Node, what string, keys ...string) map[string]*yaml.Node {
	fields := map[string]*yaml.Node{}
	w.entries(n, what, func(key string, keyNode, value *yaml.Node) {
		if !slices.Contains(keys, key) {
			w.failf(keyNode, "unknown key %q in %s; valid: %s", key, what, strings.Join(keys, " "))
		} else if !isNull(value) {
			fields[key] = value
		}
	})
	return fields
}

// need returns a field that may not be left out of the mapping n.
func (w *walker) need(n *yaml.Node, fields map[string]*yaml.Node, key string) *yaml.Node {
	if fields[key] == nil {
		w.failf(n, "the key %q is missing", key)
	}
	return fields[key]
}

// list returns the items of a sequence. Anything else is a list of one.
func (w *walker) list(n *yaml.Node, limit int) []*yaml.Node {
	switch {
	case n == nil || w.err != nil:
		return nil
	case resolved(n).Kind != yaml.SequenceNode:
		return []*yaml.Node{n}
	}
	items := resolved(n).Content
	if len(items) == 0 || len(items) > limit {
		w.failf(n, "a list of %d items; valid: 1 to %d", len(items), limit)
		return nil
	}
	return items
}

func (w *walker) text(n *yaml.Node) string {
	switch {
	case n == nil || w.err != nil:
	case resolved(n).Kind != yaml.ScalarNode || isNull(n):
		w.failf(n, "want a single value here; put quotes around a pattern that has { in it")
	case len(resolved(n).Value) > maxName:
		w.failf(n, "a value of %d bytes; the limit is %d", len(resolved(n).Value), maxName)
	default:
		return strings.TrimSpace(resolved(n).Value)
	}
	return ""
}

// choice returns one of the valid words, which may be written in any letter case.
func (w *walker) choice(n *yaml.Node, what string, valid ...string) string {
	word := strings.ToLower(w.text(n))
	if n != nil && !slices.Contains(valid, word) {
		w.failf(n, "unknown %s %q; valid: %s", what, word, strings.Join(valid, " "))
	}
	return word
}

func (w *walker) flag(n *yaml.Node) bool {
	word := w.choice(n, "truth value", "true", "false", "yes", "no", "on", "off")
	return word == "true" || word == "yes" || word == "on"
}

func (w *walker) number(n *yaml.Node, least int) int {
	if n == nil {
		return 0
	}
	value, err := parseNumber(w.text(n), least)
	if err != nil {
		w.failf(n, "%v", err)
	}
	return value
}

func parseNumber(text string, least int) (int, error) {
	value, err := strconv.Atoi(strings.TrimSpace(text))
	if err != nil || value < least || value > maxNumber {
		return 0, fmt.Errorf("%q is not a whole number from %d to %d", text, least, maxNumber)
	}
	return value, nil
}
