// Package yamlfile parses a YAML file that a person may have edited, and explains its syntax errors.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Root returns the root of the file's one document, or nil if it is empty. An error begins
// "line N: " if the line is known.
func Root(text []byte) (root *yaml.Node, err error) {
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var next yaml.Node
		switch err := decoder.Decode(&next); {
		case errors.Is(err, io.EOF):
			return root, nil
		case err != nil:
			return nil, explain(text, err)
		case next.Content[0].ShortTag() == "!!null":
		case root != nil:
			return nil, fmt.Errorf("line %d: a second YAML document begins here; the file may have only one", next.Line)
		default:
			root = next.Content[0]
		}
	}
}

// commonMistakes cause syntax errors about which the YAML parser says nothing helpful.
var commonMistakes = []struct {
	sign   *regexp.Regexp
	advice string
}{
	{regexp.MustCompile(`(?m)^[^#"'\n]*[-:\[,] *(\*[^\s,\]]*[.*{]|\{[\w,]+\}[\w.*])`), "put quotes around a pattern that begins with * or {"},
	{regexp.MustCompile(`(?m)^ *\t\s*[^#\s"]`), "YAML is indented with spaces, not tabs"},
	{regexp.MustCompile("(?m)^```"), "this Markdown fence is not YAML"},
}

func explain(text []byte, err error) error {
	for _, mistake := range commonMistakes {
		if found := mistake.sign.FindIndex(text); found != nil {
			return fmt.Errorf("line %d: %s", 1+bytes.Count(text[:found[0]], []byte("\n")), mistake.advice)
		}
	}
	return errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
}
