// Package hfenv reads the environment as huggingface_hub does: its cache, its token and its switches.
package hfenv

import (
	"cmp"
	"os"
	"os/user"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/store"
)

// IsSet reports whether a switch such as HF_HUB_OFFLINE is on.
func IsSet(name string) bool {
	return slices.Contains([]string{"1", "ON", "YES", "TRUE"}, strings.ToUpper(os.Getenv(name)))
}

func home() string {
	return expand(cmp.Or(os.Getenv("HF_HOME"), cmp.Or(os.Getenv("XDG_CACHE_HOME"), "~/.cache")+"/huggingface"))
}

// CacheDir returns the directory of the cache.
func CacheDir() string {
	return store.Clean(cmp.Or(expand(cmp.Or(os.Getenv("HF_HUB_CACHE"), os.Getenv("HUGGINGFACE_HUB_CACHE"))), home()+"/hub"))
}

// RepositoryDir returns the directory in which the cache keeps OWNER/NAME.
func RepositoryDir(repository string) string {
	return store.Join(CacheDir(), "models--"+strings.ReplaceAll(repository, "/", "--"))
}

// CachedCommit returns the commit at which the cache last saw a branch or a tag. Any other revision is returned as it is.
func CachedCommit(repository, revision string) string {
	if ref, err := store.ReadFile(store.Join(RepositoryDir(repository), "refs", revision), 1<<10); err == nil {
		return strings.TrimSpace(string(ref))
	}
	return revision
}

// Token returns the user's token, or "".
func Token() string {
	if IsSet("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
		return ""
	}
	if token := strings.TrimSpace(cmp.Or(os.Getenv("HF_TOKEN"), os.Getenv("HUGGING_FACE_HUB_TOKEN"))); token != "" {
		return token
	}
	text, _ := store.Local{}.ReadFile(cmp.Or(expand(os.Getenv("HF_TOKEN_PATH")), home()+"/token"), 16<<10) // Most users have none.
	return strings.TrimSpace(string(text))
}

var (
	homePrefix = regexp.MustCompile(`^~[^/]*`)
	variable   = regexp.MustCompile(`\$(\w+|\{[^}]*\})`)
)

// expand replaces ~, ~user and then $NAME as huggingface_hub does, since Docker and Kubernetes pass
// them on unexpanded. What is not defined stays as it is.
func expand(path string) string {
	path = homePrefix.ReplaceAllStringFunc(path, func(tilde string) string { return cmp.Or(homeOf(tilde[1:]), tilde) })
	return variable.ReplaceAllStringFunc(path, func(word string) string {
		if value, set := os.LookupEnv(strings.Trim(word, "${}")); set {
			return value
		}
		return word
	})
}

// homeOf returns the home directory of a user, or of the current one if name is empty.
func homeOf(name string) string {
	find := func() (*user.User, error) { return user.Lookup(name) }
	if name == "" {
		if home := os.Getenv("HOME"); home != "" {
			return home
		}
		find = user.Current
	}
	account, err := find()
	if err != nil {
		return ""
	}
	return account.HomeDir
}
