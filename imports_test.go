package moeckpt_test

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"testing"
)

const module = "github.com/moeckpt/moeckpt"

// layers lists the packages from the top down. A pattern ending in /* stands for packages that are
// siblings; each entry also covers what lies below it in the tree.
var layers = []string{
	"bench", "cmd", ".", "layouts/*", "layouts", "verify", "model", "shard/run", "shard", "formats", "kernels", "internal", "tensor",
}

// layerOf returns a package's place in layers, and the sibling to which it belongs.
func layerOf(pkg string) (layer int, sibling string) {
	for dir := pkg; ; dir = path.Dir(dir) {
		if i := slices.Index(layers, dir); i >= 0 && (dir != "." || pkg == ".") {
			return i, ""
		}
		if i := slices.Index(layers, path.Dir(dir)+"/*"); i >= 0 {
			return i, dir
		}
		if dir == "." {
			return -1, ""
		}
	}
}

func TestImportsPointDown(t *testing.T) {
	checked := 0
	ok(t, fs.WalkDir(os.DirFS("."), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if err != nil || !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.ImportsOnly)
		if err != nil {
			return err
		}
		own, ownSibling := layerOf(path.Dir(name))
		if own < 0 {
			t.Errorf("%s is in no layer", name)
		}
		for _, spec := range file.Imports {
			if rest, ours := strings.CutPrefix(must(strconv.Unquote(spec.Path.Value)), module); ours {
				checked++
				if layer, sibling := layerOf(path.Clean("./" + rest)); layer < own || layer == own && sibling != ownSibling {
					t.Errorf("%s imports %s", name, spec.Path.Value)
				}
			}
		}
		return nil
	}))
	if checked == 0 {
		t.Error("no import was found")
	}
}
