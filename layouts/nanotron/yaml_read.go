package nanotron

import (
	"fmt"
	"maps"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"unicode/utf16"

	"go.yaml.in/yaml/v3"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/yamlfile"
)

// Limits on a config file. nanotron's are a few kilobytes, more with long lists of data sets.
const (
	maxDocument = 1 << 20
	maxNesting  = 32
)

// readDocument returns nil if there is no such file.
func readDocument(dir layouts.Dir, name string) (doc document, warnings []string, err error) {
	if !dir.Has(name) {
		return nil, nil, nil
	}
	data, err := dir.ReadFile(name)
	if err != nil {
		return nil, nil, err
	}
	var l loader
	if doc, err = l.load(data); err != nil {
		return nil, nil, fmt.Errorf("%s: %w", dir.Path(name), err)
	}
	if l.overridden != "" {
		warnings = append(warnings, fmt.Sprintf("%s: %s; the last one counts, as in nanotron", dir.Path(name), l.overridden))
	}
	return doc, warnings, nil
}

func parseDocument(data []byte) (document, error) { return new(loader).load(data) }

// loader gives YAML the meaning that PyYAML does. The YAML library parses it, but follows a later
// version of the language, and refuses a repeated key.
type loader struct {
	size int // so far, with aliases unfolded
	// overridden describes the first key that is repeated with another value.
	overridden string
}

func (l *loader) load(data []byte) (document, error) {
	if len(data) > maxDocument {
		return nil, fmt.Errorf("%d bytes; the limit is %d", len(data), maxDocument)
	}
	root, err := yamlfile.Root(data)
	if err != nil {
		root, err = yamlfile.Root(pythonSyntax.ReplaceAllFunc(data, respell))
	}
	if err != nil {
		return nil, err
	}
	if root == nil || root.Kind != yaml.MappingNode {
		return nil, fmt.Errorf("it begins %q; want a mapping of settings", data[:min(len(data), 40)])
	}
	return l.mapping(root, 0)
}

// pythonSyntax matches what Python reads and the YAML library does not: directives such as %YAML 1.2,
// and JSON's escapes for a slash and an emoji. It matches an escaped backslash only to step over it.
var pythonSyntax = regexp.MustCompile(`(?m)^\x{feff}?%.*|\\[\\/]|(?i:\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})`)

func respell(match []byte) []byte {
	var high, low rune
	switch _, err := fmt.Sscanf(string(match), `\u%4x\u%4x`, &high, &low); {
	case err == nil:
		return fmt.Appendf(nil, `\U%08x`, utf16.DecodeRune(high, low))
	case match[0] != '\\':
		return nil
	case match[1] == '/':
		return match[1:]
	}
	return match
}

func (l *loader) value(node *yaml.Node, depth int) (any, error) {
	if l.size += 1 + len(node.Value); l.size > maxDocument || depth > maxNesting {
		return nil, fmt.Errorf("line %d: with aliases unfolded, the limits are %d bytes and %d levels", node.Line, maxDocument, maxNesting)
	}
	switch node.Kind {
	case yaml.AliasNode:
		return l.value(node.Alias, depth)
	case yaml.MappingNode:
		return l.mapping(node, depth)
	case yaml.ScalarNode:
		return scalar(node)
	}
	list := make([]any, len(node.Content))
	for i, item := range node.Content {
		var err error
		if list[i], err = l.value(item, depth+1); err != nil {
			return nil, err
		}
	}
	return list, nil
}

// mapping lets a later key override an earlier one, and its own keys those that "<<" merges in.
func (l *loader) mapping(node *yaml.Node, depth int) (document, error) {
	own, inherited := document{}, document{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, keyErr := l.value(pair[0], depth+1)
		value, err := l.value(pair[1], depth+1)
		if keyErr != nil {
			return nil, keyErr
		} else if err != nil {
			return nil, err
		}
		name := fmt.Sprint(key)
		if pair[0].ShortTag() != "!!merge" {
			if earlier, repeated := own[name]; repeated && l.overridden == "" && !reflect.DeepEqual(earlier, value) {
				l.overridden = fmt.Sprintf("line %d gives %s a second value", pair[0].Line, name)
			}
			own[name] = value
			continue
		}
		sources, isList := value.([]any)
		if !isList {
			sources = []any{value}
		}
		for _, source := range slices.Backward(sources) { // the first of a list wins
			keys, isMapping := source.(document)
			if !isMapping {
				return nil, fmt.Errorf("line %d: << takes a mapping, or a list of them", pair[0].Line)
			}
			maps.Copy(inherited, keys)
		}
	}
	maps.Copy(inherited, own)
	return inherited, nil
}

var (
	pythonTrue  = strings.Fields("true True TRUE yes Yes YES on On ON")
	pythonFalse = strings.Fields("false False FALSE no No NO off Off OFF")
	// agreedNumber matches the numbers that PyYAML and the YAML library read alike.
	agreedNumber = regexp.MustCompile(`^[-+]?(0b[01_]+|0[0-7_]*|0x[\da-fA-F_]+|[1-9][\d_]{0,17}|\d[\d_]*\.[\d_]*([eE][-+]\d+)?)$`)
	numberLike   = regexp.MustCompile(`^[-+.\d]`)
)

func scalar(node *yaml.Node) (value any, err error) {
	plain, text := node.Style == 0, node.Value
	switch isBool := plain || node.ShortTag() == "!!bool"; {
	case isBool && slices.Contains(pythonTrue, text):
		return true, nil
	case isBool && slices.Contains(pythonFalse, text):
		return false, nil
	case plain && numberLike.MatchString(text) && !agreedNumber.MatchString(text):
		return unquoted(text), nil
	}
	err = node.Decode(&value)
	return value, err
}
