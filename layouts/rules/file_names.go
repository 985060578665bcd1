package rules

import (
	"fmt"
	"io/fs"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/moeckpt/moeckpt/layouts"
)

var (
	fileExtensions  = []string{".safetensors", ".pt", ".pth", ".bin", ".ckpt"}
	filePlaceholder = regexp.MustCompile(`\{(\w+)(?::0([1-9])d?)?\}`)
	adjacentNumbers = regexp.MustCompile(`\}\d*\{`)
)

// fileTemplate names the ranks' files, as "mp_rank_{tp:02}/model.pt" does.
type fileTemplate struct {
	text     string
	format   string           // for Sprintf
	numbers  [][]axis         // the axes that each placeholder counts along
	axes     []axis           // all of those
	segments []*regexp.Regexp // for each level of the path
}

func compileFileTemplate(text string, gridAxes []axis) (fileTemplate, error) {
	t := fileTemplate{text: text}
	literal := filePlaceholder.ReplaceAllString(text, "0")
	switch {
	case !fs.ValidPath(literal) || strings.ContainsAny(literal, `\%{}`) || strings.ContainsFunc(literal, unicode.IsControl):
		return t, fmt.Errorf("%q is not a plain path inside the checkpoint, such as rank{rank}.pt or tp{tp:02}/model.safetensors", text)
	case isReserved(literal):
		return t, fmt.Errorf("%q: names that begin with moeckpt are reserved", text)
	case !slices.Contains(fileExtensions, path.Ext(text)):
		return t, fmt.Errorf("%q must end in one of %s", text, strings.Join(fileExtensions, " "))
	case adjacentNumbers.MatchString(text):
		return t, fmt.Errorf("%q: put a separator between the numbers, so that they can be read back", text)
	}
	for _, placeholder := range filePlaceholder.FindAllStringSubmatch(text, -1) {
		axes := gridAxes
		if i := slices.Index(namesOf(gridAxes), placeholder[1]); i >= 0 {
			axes = gridAxes[i : i+1]
		} else if placeholder[1] != "rank" {
			return t, fmt.Errorf("unknown placeholder %s; valid: rank %s", placeholder[0], strings.Join(namesOf(gridAxes), " "))
		}
		t.numbers = append(t.numbers, axes)
		for _, a := range axes {
			if !slices.Contains(t.axes, a) {
				t.axes = append(t.axes, a)
			}
		}
	}
	t.format = filePlaceholder.ReplaceAllString(text, "%0${2}d")
	for segment := range strings.SplitSeq(filePlaceholder.ReplaceAllString(text, "%"), "/") {
		t.segments = append(t.segments, regexp.MustCompile("^"+strings.ReplaceAll(regexp.QuoteMeta(segment), "%", `(\d{1,9})`)+"$"))
	}
	return t, nil
}

func (t fileTemplate) isSafetensors() bool { return path.Ext(t.text) == ".safetensors" }

// name returns the path of the file that holds a rank.
func (t fileTemplate) name(g grid, r rank) string {
	numbers := make([]any, len(t.numbers))
	for i, axes := range t.numbers {
		numbers[i] = g.index(r, axes)
	}
	return fmt.Sprintf(t.format, numbers...)
}

// find returns the paths in dir that fit the template, each with the values of its placeholders.
func (t fileTemplate) find(dir layouts.Dir) (map[string][]int, error) {
	found := map[string][]int{".": nil}
	for _, segment := range t.segments {
		deeper := map[string][]int{}
		for parent, numbers := range found {
			entries, err := dir.List(parent)
			if err != nil {
				return nil, fmt.Errorf("looking for %s: %w", t.text, err)
			}
			for _, entry := range entries {
				if groups := segment.FindStringSubmatch(entry.Name()); groups != nil {
					deeper[path.Join(parent, entry.Name())] = appendNumbers(slices.Clone(numbers), groups[1:])
				}
			}
		}
		found = deeper
	}
	return found, nil
}

func appendNumbers(numbers []int, digits []string) []int {
	for _, text := range digits {
		number, _ := strconv.Atoi(text) // at most nine digits
		numbers = append(numbers, number)
	}
	return numbers
}
