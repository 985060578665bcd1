package store

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

var schemePrefix = regexp.MustCompile(`^\w[\w+.-]*://`)

// splitScheme takes "scheme://" off a path, if it has one.
func splitScheme(path string) (scheme, rest string) {
	if strings.Contains(path, "://") {
		scheme = schemePrefix.FindString(path)
	}
	return scheme, path[len(scheme):]
}

// Clean is filepath.Clean, except that it keeps a scheme, and that ".." after a link to a directory
// leads to that directory's parent, as it does for the system.
func Clean(path string) string {
	if scheme, rest := splitScheme(path); scheme != "" || !strings.Contains(path, "..") {
		return scheme + filepath.Clean(rest)
	}
	clean := "."
	if filepath.IsAbs(path) {
		clean = "/"
	}
	for name := range strings.SplitSeq(path, "/") {
		if name == ".." && isLink(clean) && IsDir(clean) {
			if target, err := filepath.EvalSymlinks(clean); err == nil {
				clean = target
			}
		}
		clean = filepath.Join(clean, name)
	}
	return clean
}

func isLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil
}

// Join is filepath.Join by the rules of Clean.
func Join(elements ...string) string {
	if len(elements) > 0 && elements[0] == "" {
		return Join(elements[1:]...)
	}
	return Clean(strings.Join(elements, "/"))
}

// Dir is filepath.Dir by the rules of Clean.
func Dir(path string) string {
	scheme, rest := splitScheme(path)
	dir, _ := filepath.Split(rest)
	return Clean(scheme + dir)
}

// Real returns the absolute path, with the links resolved in as much of it as exists.
func Real(path string) string {
	if scheme, _ := splitScheme(path); scheme != "" {
		return Clean(path)
	}
	// filepath.Abs would take ".." off $PWD, which may name the working directory through a link.
	if !filepath.IsAbs(path) {
		if dir, err := os.Getwd(); err == nil {
			path = dir + "/" + path
		}
	}
	path = Clean(path)
	if resolved, err := filepath.EvalSymlinks(path); err == nil {
		return resolved
	}
	if parent := filepath.Dir(path); parent != path && filepath.IsAbs(path) {
		return filepath.Join(Real(parent), filepath.Base(path))
	}
	return path
}

// Anchor returns a path for a destination that stays true if publishing moves the working directory.
func Anchor(dst string) string {
	if dst = Clean(dst); dst == "." || strings.HasPrefix(dst+"/", "../") {
		return Real(dst)
	}
	return dst
}

// Same reports whether two paths lead to one file or directory, by whatever links and mounts, or
// would once it is written. The empty path leads nowhere.
func Same(a, b string) bool {
	infoA, errA := freshStat(a)
	infoB, errB := freshStat(b)
	if errA != nil || errB != nil {
		return a != "" && b != "" && Real(a) == Real(b)
	}
	return os.SameFile(infoA, infoB) || versionOf(infoA) == versionOf(infoB)
}

// FirstWithin returns the first of the paths that is dir or lies below it, under whatever name, or else "".
func FirstWithin(dir string, paths ...string) string {
	seen := map[string]bool{}
	for _, path := range paths {
		for above := Real(path); !seen[above]; above = Dir(above) {
			if seen[above] = true; Same(dir, above) {
				return path
			}
		}
	}
	return ""
}
