package endtoend

import (
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
)

const module = "github.com/moeckpt/moeckpt"

// layers lists the packages from the top down. A pattern ending in /* stands for packages that are
// siblings; each entry also covers what lies below it in the tree.
var layers = []string{
	"bench", "cmd", ".", "internal/engine", "layouts/*", "layouts/internal", "layouts", "internal/lora", "verify", "model", "shard/run", "shard", "formats",
	"kernels/cuda", "kernels/cpu", "internal/region", "internal/schemes", "kernels", "internal", "tensor",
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

// sources parses every Go file of the module but the tests.
func sources(t *testing.T) map[string]*ast.File {
	t.Helper()
	files := map[string]*ast.File{}
	must.OK(t, fs.WalkDir(os.DirFS("."), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && name != "." && strings.HasPrefix(entry.Name(), ".") {
			return fs.SkipDir
		}
		if err == nil && strings.HasSuffix(name, ".go") && !strings.HasSuffix(name, "_test.go") {
			files[name], err = parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
		}
		return err
	}))
	if files["moeckpt.go"] == nil {
		t.Fatal("the sources were not found")
	}
	return files
}

func TestImportsPointDown(t *testing.T) {
	checked := 0
	for name, file := range sources(t) {
		own, ownSibling := layerOf(path.Dir(name))
		if own < 0 {
			t.Errorf("%s is in no layer", name)
		}
		for _, spec := range file.Imports {
			if rest, ours := strings.CutPrefix(must.Get(strconv.Unquote(spec.Path.Value)), module); ours {
				checked++
				if layer, sibling := layerOf(path.Clean("./" + rest)); layer < own || layer == own && sibling != ownSibling {
					t.Errorf("%s imports %s", name, spec.Path.Value)
				}
			}
		}
	}
	if checked == 0 {
		t.Error("no import was found")
	}
}

func TestEveryGoroutineCatchesPanics(t *testing.T) {
	for name, file := range sources(t) {
		for node := range ast.Preorder(file) {
			if body := goroutineOf(node); body != nil && !strings.HasPrefix(name, "bench/") && !defersCatch(body) {
				t.Errorf("%s starts a goroutine that does not begin with defer crash.Catch()", name)
			}
		}
	}
}

// goroutineOf returns the function that a go statement or a group's Go method starts, or nil.
func goroutineOf(node ast.Node) ast.Expr {
	switch n := node.(type) {
	case *ast.GoStmt:
		return n.Call.Fun
	case *ast.CallExpr:
		if strings.HasSuffix(types.ExprString(n.Fun), ".Go") {
			return n.Args[0]
		}
	}
	return nil
}

func defersCatch(function ast.Expr) bool {
	literal, isLiteral := function.(*ast.FuncLit)
	if !isLiteral || len(literal.Body.List) == 0 {
		return false
	}
	first, isDefer := literal.Body.List[0].(*ast.DeferStmt)
	return isDefer && types.ExprString(first.Call) == "crash.Catch()"
}

// fileCall matches what would bypass the stores. filepath.Join would also spoil "s3://" and "link/..".
var fileCall = regexp.MustCompile(`^((os|syscall|unix|ioutil)\.\w+|filepath\.(Join|Abs|EvalSymlinks|Glob|Walk|WalkDir))$`)

// noFileCall matches those names of the same packages that touch no file.
var noFileCall = regexp.MustCompile(`^(os\.(Getenv|LookupEnv|Args|Exit|Interrupt|DevNull|Stdout|Stderr|File)|syscall\.SIG\w+|unix\.(Mmap|Munmap|Madvise|[A-Z_]+))$`)

func TestOnlyStoresTouchFiles(t *testing.T) {
	// Besides the stores: the tools of development, and the kernels, which look for a GPU.
	exempt := regexp.MustCompile(`^(internal/(store|fixtures)|formats/internal/testfile|bench|kernels)/`)
	inStores := 0
	for name, file := range sources(t) {
		for node := range ast.Preorder(file) {
			selector, ok := node.(*ast.SelectorExpr)
			if !ok {
				continue
			}
			switch text := types.ExprString(selector); {
			case !fileCall.MatchString(text) || noFileCall.MatchString(text):
			case !exempt.MatchString(name):
				t.Errorf("%s uses %s; use internal/store", name, text)
			case strings.HasPrefix(name, "internal/store/"):
				inStores++
			}
		}
	}
	if inStores == 0 {
		t.Error("not even the local store's calls were found")
	}
}
