"""Answers from a document, as LangChain's and LlamaIndex's guides to Ollama do: retrieval.py LIBRARY URL."""

import sys

LIBRARY, URL = sys.argv[1:]
QUESTION = "What is the code for the door of the boathouse?"
PAGES = [
    "The kitchen is cleaned on Tuesdays, and the bins go out on Friday.",
    "The door of the boathouse opens with the code 7391.",
    "Guests may park behind the barn, but not on the grass.",
]

if LIBRARY == "langchain":
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_ollama import ChatOllama, OllamaEmbeddings

    store = InMemoryVectorStore.from_texts(PAGES, OllamaEmbeddings(model="all-minilm", base_url=URL))
    [page] = store.similarity_search(QUESTION, k=1)
    print(ChatOllama(model="smol", base_url=URL).invoke(f"{page.page_content}\n\n{QUESTION}").content)
else:
    from llama_index.core import Document, Settings, VectorStoreIndex
    from llama_index.embeddings.ollama import OllamaEmbedding
    from llama_index.llms.ollama import Ollama

    Settings.embed_model = OllamaEmbedding("all-minilm", base_url=URL)
    Settings.llm = Ollama("smol", base_url=URL, request_timeout=600)
    index = VectorStoreIndex.from_documents([Document(text=page) for page in PAGES])
    print(index.as_query_engine(similarity_top_k=1).query(QUESTION))
